"""LoRA (Hu et al., 2021), as two more parameters on a linear layer.

The adapter leaves module names and classes alone, so every parallel plan, refit and export applies unchanged.
"""

from collections.abc import Callable, Iterator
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


def is_adapter(name: str) -> bool:
    """Return whether a parameter's name is that of an adapter's A or B matrix."""
    return name.endswith((".lora_A", ".lora_B"))


def targets(model: Any, config: LoRAConfig, key: str = "policy.dtensor_cfg.lora_cfg") -> dict[str, nn.Linear]:
    """Return, by name, the language model's linear layers that get an adapter. The output head never does.

    `key` is the recipe key that an error names.
    """
    inside = set(decoder(model).modules())
    linears = {name: m for name, m in model.named_modules() if type(m) is nn.Linear and m in inside}

    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns)

    wanted = config.target_modules or (["*"] if config.match_all_linear else [])
    chosen = {n: m for n, m in linears.items() if matches(n, wanted) and not matches(n, config.exclude_modules)}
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
