"""Adds to a Hugging Face model the multi-token prediction (MTP) layers that its files hold and transformers skips.

DeepSeek-V3 and GLM store them as further decoder layers, each with three more norms and a projection. They are added
only for their tensors' names and shapes, and the model's `forward` does not reach them.
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

from nemo_rl.models import files
from nemo_rl.models.meta import without_weights

FAMILIES = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
# A stored MTP layer may repeat the tensors that it shares with the model.
_COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def with_mtp_layers(model: Any, count: int) -> Any:
    """Append `count` MTP layers, on the meta device, to the decoder of `model`, and return `model`.

    A model of another family is left as it is.
    """
    if not count or model.config.model_type not in FAMILIES:
        return model
    layers, norm, config = model.model.layers, type(model.model.norm), copy.deepcopy(model.config)
    size, eps = config.hidden_size, config.rms_norm_eps
    config.mlp_layer_types = ["sparse"] * (len(layers) + count)

    def next_layer() -> nn.Module:
        layer = type(layers[0])(config, len(layers))
        layer.enorm, layer.hnorm = norm(size, eps), norm(size, eps)
        layer.eh_proj = nn.Linear(2 * size, size, bias=False)
        layer.shared_head = nn.ModuleDict({"norm": norm(size, eps)})
        return layer

    for _ in range(count):
        layers.append(without_weights(next_layer))
    return model


def stored_layers(names: Iterable[str]) -> list[str]:
    """Return the names of the MTP layers whose tensors are among these."""
    return [name.removesuffix(".eh_proj.weight") for name in names if name.endswith(".eh_proj.weight")]


def copies(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map those `keys` under which the model's MTP layers repeat its embedding or head to the original's name."""
    if model.config.model_type not in FAMILIES:
        return {}
    first = files.first_names(model)
    found = {f"{layer}.{copied}": name for layer in stored_layers(first) for copied, name in _COPIES.items()}
    return {key: first[found[key]] for key in keys if key in found}
