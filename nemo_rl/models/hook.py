"""Hooks our attention into Hugging Face models, so that no model code has to be forked.

A model that is built with `attn_implementation=ATTENTION` and called with `attender=...` hands every attention layer's
queries, keys and values to that attender. The trainer's attender works on a packed sequence, and the engine's on its KV
cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from nemo_rl.kernels.attention.spec import AttentionSpec

ATTENTION = "nemo_rl"


class Attender(Protocol):
    """Computes attention for a model's layers, and so decides which tokens see which.

    It must not be a dataclass or a container, because FSDP rebuilds those when it casts a layer's inputs.
    """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Return the [batch, tokens, heads, dim] output of attention.

        Queries are [batch, heads, tokens, dim], and keys and values are [batch, kv_heads, tokens, dim]. RoPE has
        already been applied.
        """
        ...


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"] or None
    # Some models put their window in the mask alone, which transformers does not build for a custom attention.
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    declared = hasattr(type(config), "sliding_window")  # a family that has no such setting ignores a stray one
    return (getattr(config, "sliding_window", None) or None) if declared else None


def spec_of(module: Any) -> AttentionSpec:
    """Read the settings of a Hugging Face attention module, for another library's layer. It ignores any soft cap."""
    return AttentionSpec(module.layer_idx, module.scaling, _window(module, {}))


class _PlainCausal:
    """Causal attention for a call with no attender. Rows have no padding, and the queries are the last of the keys."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.softcap:
            raise NotImplementedError("a model with an attention soft cap must be called with an attender")
        positions = torch.arange(key.shape[2], device=key.device)
        gap = positions[-query.shape[2] :, None] - positions
        keep = (gap >= 0) & (gap < (spec.window or len(positions)))
        return scaled_dot_product_attention(query, key, value, keep, scale=spec.scale, enable_gqa=True).transpose(1, 2)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    attender: Attender = kwargs.get("attender") or _PlainCausal()
    # Compiled code brings the spec along, because reading `layer_idx` would give each layer a graph of its own.
    if (spec := getattr(attender, "known_spec", None)) is None:
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        spec = AttentionSpec(module.layer_idx, scale, _window(module, kwargs), kwargs.get("softcap"))
    return attender.attend(query, key, value, spec).contiguous(), None


def hook_recurrent_layers(model: nn.Module) -> None:
    """Route linear-attention layers, which call no attention function, through the attender's `per_sample`."""
    for name, module in model.named_modules():
        if name.endswith(".linear_attn"):
            module.forward = partial(_recurrent, module.forward)


def _recurrent(forward: Callable[..., Tensor], hidden_states: Tensor, attender: Any = None, **kwargs: Any) -> Tensor:
    return attender.per_sample(forward, hidden_states) if attender else forward(hidden_states, **kwargs)


AttentionInterface.register(ATTENTION, _attention)
