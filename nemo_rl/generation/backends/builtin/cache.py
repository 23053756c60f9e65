"""The KV cache: one pool of rows for prompts and one for completions.

Rows in use are always the first ones, so attention reads the cache through views and never gathers it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.errors import UserError
from nemo_rl.models.hook import AttentionSpec

_ZEROED_AT_ONCE = 32


@dataclass(frozen=True)
class Layer:
    """What one call of attention stores. `source` is the earlier call whose keys and values it reuses, if any."""

    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    source: int | None

    @property
    def token_bytes(self) -> int:
        own = self.kv_heads * (self.key_size + self.value_size) * self.dtype.itemsize
        return own if self.source is None else 0


class _Probe:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._seen: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        source = next((i for i, (k, v) in enumerate(self._seen) if k is key and v is value), None)
        self._seen.append((key, value))
        self.layers.append(Layer(key.shape[1], key.shape[-1], value.shape[-1], value.dtype, source))
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])


def probe(model: nn.Module, device: torch.device) -> list[Layer]:
    """The model's attention calls in order, found by running one token. Configs and parameters can mislead: layers
    differ in shape or share keys, and under FSDP fp32 parameters compute in bf16."""
    attender, zero = _Probe(), torch.zeros(1, 1, dtype=torch.long, device=device)
    model(input_ids=zero, position_ids=zero, use_cache=False, logits_to_keep=1, attender=attender)
    if not attender.layers:
        raise UserError(f"policy.model_name is a {type(model).__name__}, whose attention the engine cannot reach")
    return attender.layers


class Pool[Owner]:
    """For each layer, [rows, kv_heads, length, size] keys and values. `owners[i]` holds row i."""

    def __init__(self, layers: Sequence[Layer], rows: int, length: int, device: torch.device) -> None:
        self.owners: list[Owner] = []
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.tensors: list[Tensor] = []
        self._rows = rows
        self._zeroed = 0
        for layer in layers:
            if layer.source is not None:
                self.layers.append(self.layers[layer.source])
                continue
            like: dict[str, Any] = {"dtype": layer.dtype, "device": device}
            keys = torch.empty(rows, layer.kv_heads, length, layer.key_size, **like)
            values = torch.empty(rows, layer.kv_heads, length, layer.value_size, **like)
            self.layers.append((keys, values))
            self.tensors += [keys, values]

    @property
    def free(self) -> int:
        return self._rows - len(self.owners)

    def reach(self, length: int) -> None:
        """Make the first `length` columns usable. A masked NaN would still spoil a product, so they are zeroed; but
        only now, so that a CPU never commits memory for lengths that no sample gets to."""
        if length > self._zeroed:
            start, self._zeroed = self._zeroed, length + _ZEROED_AT_ONCE
            for tensor in self.tensors:
                tensor[:, :, start : self._zeroed] = 0

    def retain(self, keep: Callable[[Owner], object]) -> None:
        """Free the other rows, and move the last rows into the gaps."""
        kept = [bool(keep(owner)) for owner in self.owners]
        count = sum(kept)
        gaps = [row for row in range(count) if not kept[row]]
        last = [row for row in range(count, len(kept)) if kept[row]]
        if gaps:
            to, source = torch.tensor([gaps, last], device=self.tensors[0].device)
            for tensor in self.tensors:
                tensor[to, :, : self._zeroed] = tensor[source, :, : self._zeroed]
            for gap, row in zip(gaps, last, strict=True):
                self.owners[gap] = self.owners[row]
        del self.owners[count:]
