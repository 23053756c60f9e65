"""LoRA (Hu et al., 2021), as two more parameters on a linear layer.

The adapter leaves module names and classes alone, so every parallel plan, refit and export applies unchanged.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.errors import UserError
from nemo_rl.kernels.linear import linear
from nemo_rl.models.loading import decoder

logger = logging.getLogger(__name__)

# PEFT refuses `out_proj` in these families, since Mamba's fused kernel reads its weight.
_PEFT_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# A family multiplies by the weight of these layers itself, and never calls them.
_NEVER_CALLED = {
    "falcon_mamba": ("dt_proj",),
    "jamba": ("dt_proj",),
    "longcat_flash": ("classifier",),
    "mamba": ("dt_proj",),
}


def is_adapter(name: str) -> bool:
    """Return whether a parameter's name is that of an adapter's A or B matrix."""
    return name.endswith((".lora_A", ".lora_B"))


def adapted(names: Iterable[str]) -> list[str]:
    """Return the names of the layers whose adapters are among these parameters."""
    return sorted({name.rpartition(".")[0] for name in names if is_adapter(name)})


def why_unfit(model: Any, layer: str) -> str | None:
    """Say why an adapter on the linear layer of this name would not serve its purpose, or return None if it would."""
    family, kind = model.config.model_type, layer.rpartition(".")[2]
    sliced = family == "bloom" and model.config.slow_but_exact and model.config.pretraining_tp > 1
    if kind in (("dense", "dense_4h_to_h") if sliced else _NEVER_CALLED.get(family, ())):
        return f"`{family}` reads the weight of {kind} without calling it, so an adapter there learns nothing"
    if kind == "out_proj" and family in _PEFT_MAMBAS:
        return f"PEFT refuses to load an adapter on the {kind} of `{family}`, so only a merged export is of use"
    tied = model.all_tied_weights_keys
    if f"{layer}.weight" in tied or f"{layer}.weight" in tied.values():
        return f"several layers of `{family}` share the weight of {kind}, so their adapters cannot be merged into it"
    return None


def check_targets(model: Any, config: LoRAConfig, key: str) -> None:
    """Raise as `targets` does, and warn of each unfit layer that `target_modules` asks for."""
    for reason in sorted(filter(None, {why_unfit(model, name) for name in targets(model, config, key)})):
        logger.warning("%s.target_modules: %s. Name that layer in exclude_modules.", key, reason)


def targets(model: Any, config: LoRAConfig, key: str = "policy.dtensor_cfg.lora_cfg") -> dict[str, nn.Linear]:
    """Return, by name, the language model's linear layers that get an adapter. The output head never does.

    An unfit layer gets one only if `target_modules` matches it. `key` is the recipe key that an error names.
    """
    inside = set(decoder(model).modules())
    linears = {name: m for name, m in model.named_modules() if type(m) is nn.Linear and m in inside}

    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns)

    wanted = config.target_modules or (["*"] if config.match_all_linear else [])
    chosen = {n: m for n, m in linears.items() if matches(n, wanted) and not matches(n, config.exclude_modules)}
    chosen = {name: layer for name, layer in chosen.items() if config.target_modules or not why_unfit(model, name)}
    unused = [pattern for pattern in config.target_modules if not any(matches(name, [pattern]) for name in linears)]
    if unused or not chosen:
        raise UserError(
            f"{key}: {unused or 'target_modules less exclude_modules'} matches no linear layer; "
            f"this model's are {sorted({name.split('.')[-1] for name in linears})}"
        )
    return chosen


def add_adapters(model: nn.Module, config: LoRAConfig) -> None:
    """Freeze the model and add uninitialised `lora_A` [rank, in] and `lora_B` [out, rank] to each target layer."""
    model.requires_grad_(False)
    for layer in targets(model, config).values():
        layer.lora_A = nn.Parameter(layer.weight.new_empty(config.dim, layer.in_features))
        layer.lora_B = nn.Parameter(layer.weight.new_empty(layer.out_features, config.dim))
        vars(layer)["lora_scale"] = config.alpha / config.dim
        layer.forward = MethodType(_adapted, layer)  # with a partial, each layer would need its own compiled graph


def _adapted(layer: Any, input: Tensor) -> Tensor:
    output = linear(input, layer.weight, layer.bias)
    return output + linear(linear(input, layer.lora_A) * layer.lora_scale, layer.lora_B) if layer.lora_scale else output


def random_value(shape: torch.Size, config: LoRAConfig, generator: torch.Generator) -> Tensor:
    """Draw the initial value of an adapter's matrix, by the method that `lora_A_init` names."""
    if config.lora_A_init == "xavier":
        return nn.init.xavier_normal_(torch.empty(shape), generator=generator)
    return nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5, generator=generator)


def merged(name: str, value: Tensor, fetch: Callable[[str], Tensor | None], config: LoRAConfig) -> Tensor:
    """Return the weight `name` in fp32, plus its scaled B × A if `fetch` finds an adapter's matrices by name."""
    a, b = (fetch(f"{name.removesuffix('weight')}lora_{side}") for side in "AB")
    value = value.float() if value.is_floating_point() else value
    return value if a is None or b is None else torch.addmm(value, b, a, alpha=config.alpha / config.dim)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Disable the adapters within the context, so that the model serves as its own reference policy."""
    scales = [(state, state["lora_scale"]) for state in map(vars, model.modules()) if "lora_scale" in state]
    for state, _ in scales:
        state["lora_scale"] = 0.0
    try:
        yield
    finally:
        for state, scale in scales:
            state["lora_scale"] = scale
