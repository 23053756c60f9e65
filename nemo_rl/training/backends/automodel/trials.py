"""Decides at the start whether a model's layers run under `torch.compile`, and its attention in flex attention.

A trial is one plain forward pass. Wherever that reaches a layer, or an attention call, the fast path and the plain one
are both run to the side, on random values. A failure there leaves FSDP's state alone, so the run can go on.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch import Batch
from nemo_rl.cluster import progress
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.proof import TOLERANCE, proves_itself
from nemo_rl.models import lora, quirks
from nemo_rl.objectives.interface import TokenLogprobs, Values
from nemo_rl.parallel.dtensor import local
from nemo_rl.training.backends.automodel.forward import AutomodelForward
from nemo_rl.training.compiled import layers
from nemo_rl.training.compiled.flex_attention import SMALLEST_HEAD, FlexAttender
from nemo_rl.training.fast_paths import all_agree
from nemo_rl.training.forward import DeviceMicroBatch
from nemo_rl.training.packed_sequence import PackedAttender, PrefixTree
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec

logger = logging.getLogger(__name__)

# A prompt and its completions: short ones, where a wrong mask shows most, and one that fills whole blocks.
_PROMPT, _COMPLETIONS = 5, (1, 2, 3, 7, 12, 30, 60, 390)
# Inductor tunes its kernels for the first length that it sees, so the trial's sequence has about 2,000 tokens.
_GROUPS = 4

type _Pairs = Iterator[tuple[Tensor, Tensor]]


def choose_fast_paths(forward: AutomodelForward, spec: ModelSpec) -> None:
    """Turn on in `forward` the fast paths that the recipe allows and that pass on every rank. It is a collective."""
    cfg, name = spec.policy.dtensor_cfg, spec.policy.model_name
    if not cfg.use_flex_attention:
        return
    if reason := _against_flex(spec):
        logger.info("%s runs without flex attention or torch.compile: %s.", name, reason)
        return
    if cfg.enable_compile and (reason := _against_compiling(spec)):
        logger.info("The layers of %s run without torch.compile: %s.", name, reason)
    elif cfg.enable_compile:
        logger.info("Compiling the layers of %s. Later runs will find them in the cache.", name)
        if (trial := _run(_LayerTrial, forward, spec)) is not None:
            forward.compiled = trial.compiled
            for reason in sorted(trial.obstacles):
                logger.info("Layers of %s run without torch.compile where %s.", name, reason)
            if all_agree(not trial.obstacles, forward.device):
                forward.flex = True
                return
    forward.flex = _run(_AttentionTrial, forward, spec) is not None


def _against_flex(spec: ModelSpec) -> str | None:
    if not quirks.supports_packing(spec.config):
        return "it needs its own attention"
    if quirks.head_size(spec.config) < SMALLEST_HEAD:
        return f"its heads are smaller than {SMALLEST_HEAD}"
    return None


def _against_compiling(spec: ModelSpec) -> str | None:
    cfg = spec.policy.dtensor_cfg
    if cfg.custom_parallel_plan and cfg.tensor_parallel_size > 1:
        return "custom_parallel_plan gives each layer hooks of its own"
    if quirks.setting(spec.config, "num_kv_shared_layers"):
        return "they hand keys and values to each other"
    return None


def _run[T: "_Trial"](kind: type[T], forward: AutomodelForward, spec: ModelSpec) -> T | None:
    """Run a trial on a made-up micro-batch, and return it if every rank has passed."""
    lengths = [_PROMPT + length for length in _COMPLETIONS] * _GROUPS
    batch = Batch.from_lists([[0] * length for length in lengths], [[False] * length for length in lengths])
    micro = MicroBatch(batch, [PrefixTree(len(_COMPLETIONS), _PROMPT)] * _GROUPS, [])
    trial = forward.padded_attender(kind, micro)
    trial.begin(forward, spec)
    work = DeviceMicroBatch(batch.to(forward.device), trial, batch)
    with torch.no_grad():
        received = forward.boundary(work).zero_() if forward.mesh.stage else None
        forward(work, Values() if spec.scalar_head else TokenLogprobs(), received)
    return trial if all_agree(trial.passed, forward.device) else None


class _Trial(FlexAttender):
    """The attender of a trial's forward pass. It compares `FlexAttender`'s methods with `PackedAttender`'s."""

    def begin(self, forward: AutomodelForward, spec: ModelSpec) -> None:
        self._forward, self._spec, self.passed = forward, spec, True
        self._draw = torch.Generator(forward.device).manual_seed(0)
        self._gradients = [False] if spec.frozen else [True, False]

    def _prove(self, name: str, key: str, results: Callable[[], _Pairs]) -> None:
        """Compare the pairs of `results`. TP and CP ranks agree on the verdict, so all stop at the same layer."""
        forward = self._forward
        if self.passed:
            self.passed = proves_itself(name, f"{self._spec.policy.key(key)}=false", results, TOLERANCE[forward.dtype])
            for group in filter(None, (forward.mesh.tp, forward.mesh.cp)):
                self.passed = all_agree(self.passed, forward.device, group)
            progress.tick()

    def _random(self, like: Tensor, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
        tensor = torch.empty_like(like, requires_grad=False)
        local(tensor).normal_(mean, deviation, generator=self._draw)
        return tensor

    def _compare(self, runs: list[Callable[[], Any]], inputs: list[Tensor]) -> _Pairs:
        """Yield (fast, plain) pairs of the runs' outputs and, in grad mode, of the gradients of `inputs`."""
        fast, plain = (output[0] if isinstance(output := run(), tuple) else output for run in runs)
        yield fast, plain
        if torch.is_grad_enabled():
            slope = self._random(plain)
            yield from zip(*(_gradients(output, inputs, slope) for output in (fast, plain)), strict=True)


def _gradients(output: Tensor, inputs: list[Tensor], slope: Tensor) -> list[Tensor]:
    """Return the gradients of `inputs`. Vectors are joined, since one alone (a key's bias) may be all rounding."""
    grads = [local(grad) for grad in torch.autograd.grad(output, inputs, slope, materialize_grads=True)]
    vectors = [grad for grad in grads if grad.dim() == 1]
    return [grad for grad in grads if grad.dim() != 1] + ([torch.cat(vectors)] if vectors else [])


class _AttentionTrial(_Trial):
    """Tries flex attention alone, in layers that are not compiled."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        def results() -> _Pairs:
            for gradient in self._gradients:
                inputs = [self._random(x).requires_grad_(gradient) for x in (query, key, value)]
                runs = [partial(kind.attend, self, *inputs, spec) for kind in (FlexAttender, PackedAttender)]
                with torch.set_grad_enabled(gradient):
                    pairs = list(self._compare([*runs], inputs))
                yield from pairs

        self._prove("the trainer's flex attention", "use_flex_attention", results)
        return PackedAttender.attend(self, query, key, value, spec)

    def run_layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return eager(*args, **kwargs)


class _LayerTrial(_Trial):
    """Tries each compiled layer, and collects in `obstacles` the reasons why others cannot be compiled."""

    def begin(self, forward: AutomodelForward, spec: ModelSpec) -> None:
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
            self._prove(
                "the trainer's compiled layers", "enable_compile", partial(self._layer, layer, eager, args, kwargs)
            )
        return output

    def _layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> _Pairs:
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
