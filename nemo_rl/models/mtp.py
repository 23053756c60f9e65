"""Adds to a Hugging Face model the multi-token prediction (MTP) layers that its files hold and transformers skips.

DeepSeek-V3 and GLM store each as a further decoder layer, with three more norms and a projection. Nemotron-H stores
each under `mtp.layers` as two of its layers, attention and experts. They are added only for their tensors' names and
shapes, and the model's `forward` does not reach them.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from nemo_rl.models import files
from nemo_rl.models.meta import without_weights

DEEPSEEK = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
FAMILIES = (*DEEPSEEK, "nemotron_h")
NEMOTRON_LAYERS = ["full_attention", "moe"]
# A stored MTP layer may repeat the tensors that it shares with the model.
_COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def with_mtp_layers(model: Any, count: int) -> Any:
    """Add `count` MTP layers, on the meta device, to `model`, and return it. One of another family is left as it is."""
    if not count or model.config.model_type not in FAMILIES:
        return model
    if model.config.model_type in DEEPSEEK:
        model.model.layers += without_weights(partial(_of_deepseek, model, count))
    else:
        model.mtp = nn.ModuleDict({"layers": without_weights(partial(_of_nemotron, model, count))})
    return model


def _of_deepseek(model: Any, count: int) -> nn.ModuleList:
    decoder, config, layers = model.model.layers, copy.deepcopy(model.config), nn.ModuleList()
    norm = partial(type(model.model.norm), config.hidden_size, config.rms_norm_eps)
    config.mlp_layer_types = ["sparse"] * (len(decoder) + count)
    for _ in range(count):
        layers.append(layer := type(decoder[0])(config, len(decoder) + len(layers)))
        _add_inputs(layer, norm, config.hidden_size)
        layer.shared_head = nn.ModuleDict({"norm": norm()})
    return layers


def _of_nemotron(model: Any, count: int) -> nn.ModuleList:
    decoder, config, layers = model.model.layers, copy.deepcopy(model.config), nn.ModuleList()
    norm = partial(type(model.model.norm_f), config.hidden_size, config.layer_norm_epsilon)
    config.layer_types = config.layer_types + NEMOTRON_LAYERS * count
    for _ in range(count):
        attention, experts = (type(decoder[0])(config, len(decoder) + len(layers) + at) for at in range(2))
        _add_inputs(attention, norm, config.hidden_size)
        experts.final_layernorm = norm()
        layers += [attention, experts]
    return layers


def _add_inputs(layer: nn.Module, norm: Callable[[], nn.Module], size: int) -> None:
    layer.enorm, layer.hnorm, layer.eh_proj = norm(), norm(), nn.Linear(2 * size, size, bias=False)


def prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """For each MTP layer whose tensors are among these, return a prefix that their names have, and no decoder's."""
    found = (name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
    return tuple("mtp." if prefix.startswith("mtp.") else prefix for prefix in found)


def copies(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map those `keys` under which the model's MTP layers repeat its embedding or head to the original's name."""
    if model.config.model_type not in DEEPSEEK:
        return {}
    first = files.first_names(model)
    found = {prefix + copied: name for prefix in prefixes(first) for copied, name in _COPIES.items()}
    return {key: first[found[key]] for key in keys if key in found}
