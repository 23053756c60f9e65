"""The one place where our code enters a Hugging Face model, so that no model code is forked.

A model built with `attn_implementation=ATTENTION` and called with `attender=...` hands every attention layer's
queries, keys and values to that attender: the trainer's flat row, or the engine's KV cache.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "nemo_rl"


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention. A query sees keys up to `window - 1` positions back; scores are capped at `softcap`."""

    layer: int
    scale: float
    window: int | None = None
    softcap: float | None = None


class Attender(Protocol):
    """Knows who attends to whom. Not a dataclass or container: FSDP rebuilds those when it casts a layer's inputs."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """[batch, heads, tokens, dim] queries and [batch, kv_heads, tokens, dim] keys and values, after rotation,
        to [batch, tokens, heads, dim]."""
        ...


def _window(module: nn.Module, kwargs: dict[str, Any]) -> int | None:
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"] or None
    # Some models put their window in the mask alone, which transformers does not build for a custom attention.
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object, *, attender: Attender, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer: Any = module.layer_idx
    return attender.attend(
        query, key, value, AttentionSpec(layer, scale, _window(module, kwargs), kwargs.get("softcap"))
    ), None


AttentionInterface.register(ATTENTION, _attention)
