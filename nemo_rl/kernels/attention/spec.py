"""What an attention kernel must know of a layer, besides its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention. A query sees keys up to `window - 1` positions back, and `softcap` caps the scores."""

    layer: int
    scale: float
    window: int | None = None
    softcap: float | None = None
