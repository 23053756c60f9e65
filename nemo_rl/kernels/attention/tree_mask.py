"""Builds flex attention's block mask for a packed sequence, on the host and from a few numbers for each token.

A packed sequence is a prefix tree in depth-first order, so a key is seen by the queries from itself to the end of its
subtree. That one range for each key describes both packing and shared prefixes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from nemo_rl.batch import to_device
from nemo_rl.kernels.attention.blocks import AttentionSpan

BLOCK = 128
"""The side of the squares that flex attention skips, or computes with no mask. It must divide a rank's tokens."""


class TreeMask:
    """The mask between the tokens at the offsets `queries` and those at the offsets `keys` of a packed sequence.

    `positions` covers the whole sequence, and a sliding `window` is counted in positions. All arguments are in host
    memory.
    """

    def __init__(
        self,
        attention_spans: Sequence[AttentionSpan],
        positions: Tensor,
        queries: Tensor,
        keys: Tensor,
        window: int | None,
        device: torch.device,
    ) -> None:
        firsts, ends = _seen_by(attention_spans, len(positions), window)
        by_token = [queries, firsts[keys], ends[keys], positions[queries], positions[keys]]
        partial, full = _squares(by_token, window)
        tables = [table for squares in (partial, full, partial.T, full.T) for table in _listed(squares)]
        self._window = window
        self._by_token = [_varying(x, device) for x in by_token]
        self._tables = [_varying(x, device) for x in tables]

    def block_mask(self, queries: int, keys: int) -> BlockMask:
        """Build the `BlockMask`. Call this inside the compiled code, so that the lengths stay symbolic."""
        offsets, firsts, ends, query_positions, key_positions = self._by_token
        window = self._window

        def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            seen = (firsts[k] <= offsets[q]) & (offsets[q] < ends[k])
            return seen & (query_positions[q] - key_positions[k] < window) if window else seen

        return BlockMask((queries, keys), *self._tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)


def _seen_by(attention_spans: Sequence[AttentionSpan], length: int, window: int | None) -> tuple[Tensor, Tensor]:
    """Return, for each key, the start and the end of the range of queries that see it."""
    firsts, ends = torch.arange(length), torch.zeros(length, dtype=torch.long)
    for reach in attention_spans:
        keys = slice(reach.keys.start, reach.keys.stop)
        if not reach.ahead:
            ends[keys].clamp_(min=reach.queries.stop)
        elif window or reach.ahead == "always":
            firsts[keys] = reach.queries.start
    return firsts, ends


def _squares(by_token: Sequence[Tensor], window: int | None) -> tuple[Tensor, Tensor]:
    """Return two [query blocks, key blocks] masks: the partly visible squares, and the fully visible ones."""
    offsets, firsts, ends, query_positions, key_positions = (x.view(-1, BLOCK).aminmax(dim=1) for x in by_token)
    some = (firsts.min <= offsets.max[:, None]) & (offsets.min[:, None] < ends.max)
    full = (firsts.max <= offsets.min[:, None]) & (offsets.max[:, None] < ends.min)
    if window:
        some &= query_positions.min[:, None] - key_positions.max < window
        full &= query_positions.max[:, None] - key_positions.min < window
    return some & ~full, full


def _listed(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Convert to `BlockMask`'s format: each row's number of squares, and its column indices with those first."""
    return squares.sum(1)[None, None], (~squares).to(torch.uint8).argsort(dim=1, stable=True)[None, None]


def _varying(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device as int32, and mark the sizes that depend on the sequence's length as dynamic."""
    tensor = to_device(torch.empty(tensor.shape, dtype=torch.int32).copy_(tensor), device)
    torch._dynamo.mark_dynamic(tensor, list(range(2, tensor.dim())) or [0])
    return tensor
