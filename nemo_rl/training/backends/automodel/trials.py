"""Decides at the start whether a model's layers run under `torch.compile`, and its attention in flex attention."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.models import lora, quirks
from nemo_rl.training.backends.automodel.forward import AutomodelForward
from nemo_rl.training.compiled import layers
from nemo_rl.training.compiled.flex_attention import FlexAttender
from nemo_rl.training.compiled.trial import AttentionTrial, Pairs, Trial, against_flex, run_trial
from nemo_rl.training.fast_paths import all_agree
from nemo_rl.training.forward import Forward
from nemo_rl.training.packed_sequence import PackedAttender
from nemo_rl.training.spec import ModelSpec

logger = logging.getLogger(__name__)


def choose_fast_paths(forward: AutomodelForward, spec: ModelSpec) -> None:
    """Turn on in `forward` the fast paths that the recipe allows and that pass on every rank. It is a collective."""
    cfg, name = spec.policy.dtensor_cfg, spec.policy.model_name
    if not cfg.use_flex_attention:
        if attention := cfg.automodel_kwargs.attn_implementation:
            logger.info("%s runs without flex attention or torch.compile: attn_implementation=%s.", name, attention)
        return
    if reason := against_flex(spec):
        logger.info("%s runs without flex attention or torch.compile: %s.", name, reason)
        return
    if cfg.enable_compile and (reason := _against_compiling(spec)):
        logger.info("The layers of %s run without torch.compile: %s.", name, reason)
    elif cfg.enable_compile:
        logger.info("Compiling the layers of %s. Later runs will find them in the cache.", name)
        if (trial := run_trial(_LayerTrial, forward, spec)) is not None:
            forward.compiled = trial.compiled
            for reason in sorted(trial.obstacles):
                logger.info("Layers of %s run without torch.compile where %s.", name, reason)
            if all_agree(not trial.obstacles, forward.device):
                forward.flex = True
                return
    forward.flex = run_trial(AttentionTrial, forward, spec) is not None


def _against_compiling(spec: ModelSpec) -> str | None:
    cfg = spec.policy.dtensor_cfg
    if cfg.custom_parallel_plan and cfg.tensor_parallel_size > 1:
        return "custom_parallel_plan gives each layer hooks of its own"
    if quirks.setting(spec.config, "num_kv_shared_layers"):
        return "they hand keys and values to each other"
    return None


class _LayerTrial(Trial):
    """Tries each compiled layer, and collects in `obstacles` the reasons why others cannot be compiled."""

    def begin(self, forward: Forward, spec: ModelSpec) -> None:
        super().begin(forward, spec)
        self.compiled, self.obstacles = {}, set()
        self._specs: set[AttentionSpec] = set()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        self._specs.add(spec)
        return PackedAttender.attend(self, query, key, value, spec)

    def run_layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._specs.clear()
        output = eager(*args, **kwargs)
        if obstacle := layers.obstacle(layer):
            self.obstacles.add(obstacle)
        elif len(self._specs) != 1 or not args:
            self.obstacles.add("a layer does not take its states first and attend once")
        else:
            self.compiled = {**self.compiled, layer: self._specs.pop()}
            off = f"{self._spec.policy.key('enable_compile')}=false"
            self._prove("the trainer's compiled layers", off, partial(self._layer, layer, eager, args, kwargs))
        return output

    def _layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Pairs:
        """Compare the layer in each way that a run calls it: with a gradient, without, and with LoRA switched off."""
        ways: list[tuple[bool, Any]] = [(gradient, nullcontext()) for gradient in self._gradients]
        if self._spec.policy.dtensor_cfg.lora_cfg.enabled and not self._spec.frozen:
            ways.append((False, lora.switched_off(layer)))
        for gradient, adapters in ways:
            # Small states, or the residual stream would hide what the layer adds to it.
            own = (self._random(args[0], deviation=0.1).requires_grad_(gradient), *args[1:])
            runs = [partial(FlexAttender.run_layer, self, layer, eager, own, kwargs), partial(eager, *own, **kwargs)]
            with self._random_weights(layer) as weights, adapters, torch.set_grad_enabled(gradient):
                pairs = list(self._compare([*runs], [own[0], *weights]))
            yield from pairs

    @contextmanager
    def _random_weights(self, layer: nn.Module) -> Iterator[list[Tensor]]:
        """Give the layer random weights within the context, and yield the trainable ones.

        Real weights can make rounding look like a fault, and a new adapter's zeros would hide one.
        """
        real = [(own._parameters, *item) for own in layer.modules() for item in own.named_parameters(recurse=False)]
        try:
            for parameters, name, weight in (item for item in real if item[2].is_floating_point()):  # not NF4's bytes
                deviation = weight.shape[-1] ** -0.5 / (4 if name == "lora_B" else 1)
                values = self._random(weight, 1.0, 0.1) if weight.dim() < 2 else self._random(weight, 0.0, deviation)
                parameters[name] = nn.Parameter(values, weight.requires_grad)
            yield [weight for weight in layer.parameters() if weight.requires_grad]
        finally:
            for parameters, name, weight in real:
                parameters[name] = weight
