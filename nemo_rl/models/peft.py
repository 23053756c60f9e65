"""Translates adapters between our names and shapes and those of PEFT's files."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.models import files, lora

_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(?P<wrapper>.+)\.lora_(embedding_)?A(\.weight)?")


def as_stored(
    model: Any, trained: Mapping[str, Tensor], config: LoRAConfig, *, may_have_tower: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors of `adapter_model.safetensors`, and what `adapter_config.json` says about them.

    If the base `may_have_tower`, transformers opens it with its vision tower or without, and the two classes name their
    layers differently. Everything is then listed under both names.
    """
    layers, weights = lora.adapted(trained), lora.adapted_parameters(trained)
    aliases = {alias: name for alias, name in files.first_names(model).items() if name in trained}
    tensors = {alias: trained[name] for alias, name in aliases.items() if not lora.is_adapter(name)}
    owners = {name.rpartition(".")[0] for name in tensors}
    whole = sorted(name for name in owners if not any(name.startswith(f"{other}.") for other in owners))
    tied = len(set(aliases.values())) < len(aliases)
    tensors |= {f"{layer}.lora_{side}.weight": trained[f"{layer}.lora_{side}"] for layer in layers for side in "AB"}
    for name, wrapper in _wrappers(model, weights).items():
        a, b = _input_side_first(model, name, trained[f"{name}_lora_A"], trained[f"{name}_lora_B"])
        tensors[f"{wrapper}.lora_A.weight"] = a.flatten(0, -2)
        tensors[f"{wrapper}.lora_B.weight"] = b.movedim(0, -1).flatten(1) if b.dim() == 3 else b
    if may_have_tower:
        tensors |= {_beside_a_tower(model, name): value for name, value in tensors.items()}
        layers, weights, whole = (
            sorted({*own, *(_beside_a_tower(model, name) for name in own)}) for own in (layers, weights, whole)
        )
    if model.config.model_type == "laguna":  # PEFT renames these keys as it would stored ones, which spoils any other
        tensors = {name.replace(".shared_experts.", ".shared_expert."): value for name, value in tensors.items()}
    settings = {
        "peft_type": "LORA",
        "r": config.dim,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "target_modules": layers,
        "modules_to_save": whole or None,
        "inference_mode": True,
    }
    # Older versions of PEFT do not know some of these.
    options = config.model_dump(include={"use_rslora", "rank_pattern", "alpha_pattern"})
    options |= {"target_parameters": weights, "ensure_weight_tying": tied}
    stored = {_PREFIX + name: value.contiguous().clone() for name, value in tensors.items()}
    return stored, settings | {name: value for name, value in options.items() if value}


def as_loaded(
    model: Any, stored: Mapping[str, Tensor], target_parameters: Collection[str]
) -> tuple[dict[str, Tensor], list[str]]:
    """Return a PEFT file's tensors in our form, and the keys of those that have no place in `model`."""
    stored = {key.removeprefix(_PREFIX): value for key, value in stored.items()}
    pairs = {
        found["wrapper"]: (key, "B".join(key.rsplit("A", 1))) for key in stored if (found := _MATRIX.fullmatch(key))
    }
    pairs = {wrapper: keys for wrapper, keys in pairs.items() if keys[1] in stored}
    paired = {key for keys in pairs.values() for key in keys}
    tensors, others = renamed(model, {k.replace(".base_layer.", "."): v for k, v in stored.items() if k not in paired})

    endings = tuple(f".{name}" for name in target_parameters)
    targeted = [name for name, _ in model.named_parameters() if f".{name}".endswith(endings)]
    places = {wrapper: name for name, wrapper in _wrappers(model, targeted).items()}
    weights = own_names(model, (f"{wrapper}.weight" for wrapper in pairs))
    for wrapper, keys in pairs.items():
        a, b = (stored[key] for key in keys)
        name = next(filter(None, map(places.get, _spellings(wrapper))), None) or weights.get(f"{wrapper}.weight")
        if name is None or a.dim() != 2 or b.dim() != 2:
            others += keys
            continue
        module, shape = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name).shape
        if len(shape) == 3 and not len(a) % shape[0] and b.shape[1] == len(a):
            a, b = _input_side_first(
                model, name, a.unflatten(0, (shape[0], -1)), b.unflatten(1, (-1, shape[0])).movedim(2, 0)
            )
        elif isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D":  # their weights are [in, out]
            a, b = b.T, a.T
        prefix = name.removesuffix("weight") if isinstance(module, nn.Linear | nn.Embedding) else f"{name}_"
        tensors |= {f"{prefix}lora_A": a, f"{prefix}lora_B": b}
    return tensors, others


def renamed(model: Any, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Give tensors in our form the names that they have in `model`, and list those that have no place there."""
    weights = {key: re.sub(r"_lora_[AB]$", "", re.sub(r"\.lora_[AB]$", ".weight", key)) for key in tensors}
    names, first, found = own_names(model, weights.values()), files.first_names(model), {}
    for key, weight in weights.items():
        if weight in names and key == weight:
            found[first[names[weight]]] = tensors[key]
        elif weight in names:
            found[f"{names[weight].rpartition('.')[0]}.{key.rpartition('.')[2]}"] = tensors[key]
    return found, [key for key, weight in weights.items() if weight not in names]


def own_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map the keys that can be placed to the model's names for them.

    They may be from the class with a vision tower or from that without, or from an earlier version of transformers.
    """
    known = model.state_dict().keys()
    names = {key: next(filter(known.__contains__, _spellings(key)), None) for key in keys}
    earlier = files.sources(model, [key for key, name in names.items() if not name])
    found = {key: group.names[0] for group in earlier if not group.converter for key in group.keys}
    return found | {key: name for key, name in names.items() if name}


def _spellings(name: str) -> list[str]:
    bare = name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
    return [name, bare, bare.replace("model.", "model.language_model.", 1), f"language_model.{bare}"]


def _wrappers(model: Any, weights: Collection[str]) -> dict[str, str]:
    """Return where PEFT keeps the adapter of each weight. It wraps a module once for each, the first innermost."""
    places = {}
    for owner in {name.rpartition(".")[0] for name in weights}:
        own = [name for name, _ in model.get_submodule(owner).named_parameters(owner, recurse=False) if name in weights]
        places |= {name: owner + ".base_layer" * depth for depth, name in enumerate(reversed(own))}
    return places


def _input_side_first(model: Any, weight: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Turn our pair for a weight into PEFT's, whose A always takes the input, or PEFT's into ours."""
    return (
        (b.mT, a.mT) if a.dim() == 3 and lora.is_transposed(model.get_submodule(weight.rpartition(".")[0])) else (a, b)
    )


def _beside_a_tower(model: Any, name: str) -> str:
    """Return the name that a tensor of a language model has in the class that also builds the vision tower."""
    if model.config.model_type == "llama4_text":
        return f"language_model.{name}"
    return name.replace("model.", "model.language_model.", 1)
