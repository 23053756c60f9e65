"""The KV cache's memory: one tensor of pages, and each layer's place in a page."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nemo_rl.errors import UserError
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.paged_attention import PAGE_SIZE, LayerCache


@dataclass(frozen=True)
class Layer:
    """One call of attention. `source` is the earlier call whose keys and values it reuses, if any."""

    spec: AttentionSpec
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    source: int | None = None

    @property
    def numbers(self) -> int:
        """In a token's keys and values."""
        return self.kv_heads * (self.key_size + self.value_size)


class _Probe:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._seen: list[tuple[Tensor, Tensor, int | None]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        alike = (i for i, (k, v, window) in enumerate(self._seen) if k is key and v is value and window == spec.window)
        shape = query.shape[1], key.shape[1], key.shape[-1], value.shape[-1]
        self.layers.append(Layer(spec, *shape, value.dtype, next(alike, None)))
        self._seen.append((key, value, spec.window))
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])


def probe(model: nn.Module, device: torch.device) -> list[Layer]:
    """The model's attention calls in order, found by running one token. Configs and parameters can mislead: layers
    differ in shape or share keys, and under FSDP fp32 parameters compute in bf16."""
    attender, zero = _Probe(), torch.zeros(1, 1, dtype=torch.long, device=device)
    model(input_ids=zero, position_ids=zero, use_cache=False, logits_to_keep=1, attender=attender)
    if not attender.layers:
        raise UserError(f"the model is a {type(model).__name__}, whose attention the engine cannot reach")
    return attender.layers


class KVCache:
    """A page holds `PAGE_SIZE` tokens of one group of layers. A group's layers have the same window, and all groups
    take about the same room, so that one pool serves them all and a page that a window frees can go to any layer.

    Attributes:
        windows: each group's.
        group_of: each layer's group.
        views: each layer's keys and values, while the cache has memory.
    """

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        self.layers, self.dtype, self.device = layers, layers[0].dtype, device
        self.views: list[LayerCache] = []
        self._memory: Tensor | None = None
        self._address = torch.zeros(1, dtype=torch.long, device=device)

        stored = {index: layer for index, layer in enumerate(layers) if layer.source is None}
        kinds = sorted({layer.spec.window for layer in layers}, key=lambda window: window or 0)
        totals = [sum(own.numbers for own in stored.values() if own.spec.window == window) for window in kinds]
        self._width = max(min(totals), *(layer.numbers for layer in layers))  # a token's numbers in a page
        self.token_bytes = sum(totals) * self.dtype.itemsize
        windows, places = [], {}
        for window in kinds:
            used = self._width
            for index, layer in stored.items():
                if layer.spec.window == window:
                    if used + layer.numbers > self._width:
                        windows, used = [*windows, window], 0
                    places[index], used = (len(windows) - 1, used), used + layer.numbers
        self.windows = tuple(windows)
        self.group_of, self._offsets = zip(
            *(places[index if layer.source is None else layer.source] for index, layer in enumerate(layers)),
            strict=True,
        )

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self._width * self.dtype.itemsize

    def allocate(self, pages: int) -> None:
        """Take memory for the pages 0 to `pages`. Nothing is written, so a CPU commits only those that get used."""
        self.free()
        self._memory = memory = torch.empty(1 + pages, PAGE_SIZE * self._width, dtype=self.dtype, device=self.device)
        self._address.fill_(memory.data_ptr())
        for layer, offset in zip(self.layers, self._offsets, strict=True):
            own = memory[:, PAGE_SIZE * offset : PAGE_SIZE * (offset + layer.numbers)]
            halves = own.split([PAGE_SIZE * layer.kv_heads * size for size in (layer.key_size, layer.value_size)], 1)
            keys, values = (half.unflatten(1, (layer.kv_heads, PAGE_SIZE, -1)) for half in halves)
            self.views.append(LayerCache(keys, values, self._address))

    def free(self) -> None:
        self.views, self._memory = [], None

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each pair's first page to its second."""
        assert self._memory is not None
        sources, targets = torch.tensor(pairs, device=self.device).unbind(1)
        self._memory[targets] = self._memory[sources]
