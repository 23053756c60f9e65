"""Translates adapters between our names and shapes and those of PEFT's files."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.models import files, lora

_PREFIX = "base_model.model."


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
