"""LoRA (Hu et al., 2021), as two more parameters beside a weight, which it changes by `lora_B @ lora_A`.

The adapter leaves module names and classes alone, so every parallel plan, refit and export applies unchanged. A linear
layer's are `<layer>.lora_A` and `.lora_B`. Those of another weight, such as a stack of experts, are `<weight>_lora_A`
and `_lora_B`, and are stacked as it is.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.errors import UserError
from nemo_rl.kernels.linear import linear
from nemo_rl.models.derived_weights import derive_weight
from nemo_rl.models.loading import decoder

logger = logging.getLogger(__name__)

_KEY = "policy.dtensor_cfg.lora_cfg"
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
    return name.endswith(("lora_A", "lora_B"))


def adapted(names: Iterable[str]) -> list[str]:
    """Return the names of the layers whose adapters are among these parameters."""
    return sorted({name.removesuffix(".lora_A") for name in names if name.endswith(".lora_A")})


def adapted_parameters(names: Iterable[str]) -> list[str]:
    """Return the names of the weights outside linear layers whose adapters are among these parameters."""
    return sorted({name.removesuffix("_lora_A") for name in names if name.endswith("_lora_A")})


def is_transposed(module: nn.Module) -> bool:
    """Whether the module's weights are [..., in, out], as gpt-oss's experts are. `lora_B` is then on the input side."""
    return getattr(module, "is_transposed", False)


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


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns)


def _unused(patterns: list[str], names: Iterable[str]) -> list[str]:
    return [pattern for pattern in patterns if not any(_matches(name, [pattern]) for name in names)]


def targets(model: Any, config: LoRAConfig, key: str = _KEY) -> dict[str, nn.Linear]:
    """Return, by name, the language model's linear layers that get an adapter. The output head never does.

    An unfit layer gets one only if `target_modules` matches it. `key` is the recipe key that an error names.
    """
    inside = set(decoder(model).modules())
    linears = {name: m for name, m in model.named_modules() if type(m) is nn.Linear and m in inside}
    whole = {inner for module in saved_modules(model, config, key) for inner in module.modules()}
    wanted = config.target_modules or (["*"] if config.match_all_linear else [])
    chosen = {n: m for n, m in linears.items() if _matches(n, wanted) and not _matches(n, config.exclude_modules)}
    chosen = {n: m for n, m in chosen.items() if m not in whole and (config.target_modules or not why_unfit(model, n))}
    unused, others = _unused(config.target_modules, linears), target_parameters(model, config, key)
    if unused or not (chosen or others):
        raise UserError(
            f"{key}: {unused or 'target_modules less exclude_modules'} matches no linear layer; "
            f"this model's are {sorted({name.split('.')[-1] for name in linears})}. "
            "Name experts in target_parameters, and the embedding and the head in modules_to_save"
        )
    return chosen


def target_parameters(model: Any, config: LoRAConfig, key: str = _KEY) -> list[str]:
    """Return the names of the matrices, and stacks of them, outside linear layers that get an adapter."""
    if not config.target_parameters:
        return []
    inside = {m for m in decoder(model).modules() if not isinstance(m, nn.Linear | nn.Embedding | nn.Conv1d)}
    inside -= {inner for module in saved_modules(model, config, key) for inner in module.modules()}
    weights = [
        name
        for owner, module in model.named_modules()
        for name, weight in module.named_parameters(owner, recurse=False)
        if module in inside and weight.dim() in (2, 3) and weight.is_floating_point() and not name.endswith("bias")
    ]
    if unused := _unused(config.target_parameters, weights):
        kinds = sorted({".".join(name.split(".")[-2:]) for name in weights})
        raise UserError(
            f"{key}.target_parameters: {unused} matches no weight outside a linear layer; "
            + (f"this model's are {kinds}" if kinds else "this model has none, so use target_modules")
        )
    return [name for name in weights if _matches(name, config.target_parameters)]


def saved_modules(model: Any, config: LoRAConfig, key: str = _KEY) -> list[nn.Module]:
    """Return the modules of the language model and its head that are trained in full."""
    if not config.modules_to_save:
        return []
    inside = {*decoder(model).modules(), model.get_output_embeddings(), getattr(model, "score", None)}
    modules = {name: m for name, m in model.named_modules() if m in inside and any(True for _ in m.parameters())}
    # A value model takes the policy's settings, and has `score` in the place of the head.
    if unused := _unused(config.modules_to_save, [*modules, *["lm_head"] * hasattr(model, "score")]):
        kinds = sorted({kind for name in modules if not (kind := name.split(".")[-1]).isdigit()})
        raise UserError(f"{key}.modules_to_save: {unused} matches no module with weights; this model's are {kinds}")
    return [module for name, module in modules.items() if _matches(name, config.modules_to_save)]


def add_adapters(model: nn.Module, config: LoRAConfig, key: str = _KEY) -> None:
    """Freeze all but `modules_to_save`, and add uninitialised `lora_A` [rank, in] and `lora_B` [out, rank]."""
    layers, others = targets(model, config, key), target_parameters(model, config, key)
    model.requires_grad_(False)
    for weight in (weight for module in saved_modules(model, config, key) for weight in module.parameters()):
        weight.requires_grad_(weight.is_floating_point())
    for name, layer in layers.items():
        _add_matrices(layer, "", layer.weight, config.rank(name))
        state = {"lora_scale": config.scale(name), "lora_dropout": 0.0, "lora_pre": config.dropout_position == "pre"}
        vars(layer).update(state)
        layer.forward = MethodType(_adapted, layer)  # with a partial, each layer would need its own compiled graph
    for name in others:
        owner, _, weight = name.rpartition(".")
        module = model.get_submodule(owner)
        _add_matrices(module, f"{weight}_", model.get_parameter(name), config.rank(name))
        vars(module)["lora_scale"] = 1.0  # only a switch, since each of its weights has a scale of its own
        derive_weight(module, weight, partial(_adapted_weight, module, weight, config.scale(name)))


def _add_matrices(module: nn.Module, prefix: str, weight: Tensor, rank: int) -> None:
    *stack, rows, columns = weight.shape
    module.register_parameter(f"{prefix}lora_A", nn.Parameter(weight.new_empty(*stack, rank, columns)))
    module.register_parameter(f"{prefix}lora_B", nn.Parameter(weight.new_empty(*stack, rows, rank)))


def _adapted(layer: Any, input: Tensor) -> Tensor:
    output = linear(input, layer.weight, layer.bias)
    if not layer.lora_scale:
        return output
    dropped = partial(nn.functional.dropout, p=layer.lora_dropout) if layer.lora_dropout else lambda x: x
    update = linear(linear(dropped(input) if layer.lora_pre else input, layer.lora_A) * layer.lora_scale, layer.lora_B)
    return output + (update if layer.lora_pre else dropped(update))


def _adapted_weight(module: Any, name: str, scale: float, parameters: Mapping[str, Tensor]) -> Tensor:
    weight, a, b = (parameters[name + suffix] for suffix in ("", "_lora_A", "_lora_B"))
    return _plus(weight, a, b, scale) if module.lora_scale else weight


def _plus(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return (torch.baddbmm if a.dim() == 3 else torch.addmm)(weight.to(a.dtype), b, a, alpha=scale)


def initial_value(
    model: nn.Module, name: str, shape: torch.Size, config: LoRAConfig, generator: torch.Generator, *, nonzero: bool
) -> Tensor:
    """Draw the matrix on an adapter's input side as `lora_A_init` says. The other is zero, or with `nonzero` small."""
    transposed = is_transposed(model.get_submodule(name.rpartition(".")[0]))
    first, value = name.endswith("lora_B" if transposed else "lora_A"), torch.zeros(shape)
    for matrix in value.view(-1, *shape[-2:]) if first or nonzero else ():
        if config.lora_A_init == "xavier":
            nn.init.xavier_normal_(matrix, generator=generator)
        else:
            nn.init.kaiming_uniform_(matrix.T if transposed else matrix, a=5**0.5, generator=generator)
    return value if first else value * 0.1


def misfit(model: nn.Module, tensors: Mapping[str, Tensor], config: LoRAConfig) -> str | None:
    """Return the name of an adapter's matrix that is missing from `tensors` or has the wrong shape, if there is one."""
    for prefix in sorted({name[:-6] for name in tensors if is_adapter(name)}):
        *stack, rows, columns = model.get_parameter(f"{prefix}weight" if prefix[-1] == "." else prefix[:-1]).shape
        rank = config.rank(prefix[:-1])
        for name, shape in {
            f"{prefix}lora_A": (*stack, rank, columns),
            f"{prefix}lora_B": (*stack, rows, rank),
        }.items():
            if name not in tensors or tensors[name].shape != shape:
                return name
    return None


def merged(name: str, value: Tensor, fetch: Callable[[str], Tensor | None], config: LoRAConfig) -> Tensor:
    """Return the weight `name`, with its scaled B × A added in fp32 if `fetch` finds an adapter's matrices by name."""
    for target, prefix in (((layer := name.removesuffix(".weight")), f"{layer}."), (name, f"{name}_")):
        a, b = (fetch(f"{prefix}lora_{side}") for side in "AB")
        if a is not None and b is not None:
            return _plus(value, a.float(), b.float(), config.scale(target))
    return value


def switched_off(model: nn.Module) -> AbstractContextManager[None]:
    """Disable the adapters within the context, so that the model serves as its own reference policy."""
    return _setting(model, "lora_scale", 0.0)


def dropping(model: nn.Module, rate: float) -> AbstractContextManager[None]:
    """Turn on the adapters' dropout within the context. It draws from torch's default generator."""
    return _setting(model, "lora_dropout", rate)


@contextmanager
def _setting(model: nn.Module, name: str, value: float) -> Iterator[None]:
    before = [(state, state[name]) for state in map(vars, model.modules()) if name in state]
    for state, _ in before:
        state[name] = value
    try:
        yield
    finally:
        for state, own in before:
            state[name] = own
