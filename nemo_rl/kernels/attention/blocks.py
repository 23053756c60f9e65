"""Cuts a packed sequence's attention pattern into blocks that a kernel can take, so that no full mask is built."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

# The longest side of a block whose scores or mask are held in memory.
TILE = 512


@dataclass(frozen=True)
class AttentionSpan:
    """A range of queries and the range of keys that they attend to, causally by position.

    The ranges are offsets in the packed sequence. With `ahead`, the queries see only the keys after them, and no window
    applies. That adds the non-causal half of an image whose tokens attend both ways, either in all layers or only in
    those with a sliding window.
    """

    queries: range
    keys: range
    ahead: Literal["always", "in windows"] | None = None


@dataclass(frozen=True)
class TokenShard:
    """The tokens on one rank: their ascending offsets in the packed sequence, and their positions in their samples."""

    offsets: Sequence[int]
    positions: Sequence[int]

    def within(self, offsets: range) -> slice:
        """Return the slice of this shard whose offsets lie in a range."""
        return slice(bisect_left(self.offsets, offsets.start), bisect_left(self.offsets, offsets.stop))


@dataclass(frozen=True)
class Block:
    """A rectangle of attention scores, as slices of a query shard and a key shard.

    A `full` block needs no mask, and a `causal` one needs the kernel's own. A `masked` or `ahead` block needs an
    explicit mask, made by comparing positions.
    """

    queries: slice
    keys: slice
    kind: Literal["full", "causal", "masked", "ahead"]


def blocks(
    attention_spans: Sequence[AttentionSpan],
    queries: TokenShard,
    keys: TokenShard,
    window: int | None,
    tiled: bool,
    slides: bool = False,
) -> list[Block]:
    """List the non-empty blocks between a shard of queries and a shard of keys.

    With `tiled`, no block is larger than a tile. `slides` says that the kernel applies a sliding window itself, so that
    a causal block may be longer than the window.
    """
    limit = window or float("inf")

    def cut(q: slice, k: slice) -> Iterator[Block]:
        here, there = queries.positions[q], keys.positions[k]
        if not here or not there:
            return
        nearest, farthest = min(here) - max(there), max(here) - min(there)
        if farthest < 0 or nearest >= limit:
            return
        kind = "masked"
        if farthest < limit and nearest >= 0:
            kind = "full"
        elif queries is keys and q == k and (farthest < limit or (slides and farthest == len(here) - 1)):
            kind = "causal"
        if max(len(here), len(there)) <= TILE or (kind != "masked" and not tiled):
            yield Block(q, k, kind)
        else:
            for rows in _halves(q):
                for columns in _halves(k):
                    yield from cut(rows, columns)

    found: list[Block] = []
    for reach in attention_spans:
        q, k = queries.within(reach.queries), keys.within(reach.keys)
        if not reach.ahead:
            found += cut(q, k)
        elif window or reach.ahead == "always":
            found += (Block(rows, columns, "ahead") for rows in _tiles(q) for columns in _tiles(k))
    return found


def bundles(unmasked: Sequence[Block]) -> list[list[Block]]:
    """Group the blocks into few lists that one varlen call can take: of one kind, and with no query or key twice."""
    found: list[list[Block]] = []
    for block in sorted(unmasked, key=lambda block: block.queries.start):
        for bundle in found:
            last = bundle[-1]
            if (
                last.kind == block.kind
                and last.queries.stop <= block.queries.start
                and last.keys.stop <= block.keys.start
            ):
                bundle.append(block)
                break
        else:
            found.append([block])
    return found


def staircase(block: Block, side: int) -> list[Block]:
    """Split a causal block into causal blocks of at most `side` tokens and the full blocks below them."""
    span = block.queries
    if block.kind != "causal" or span.stop - span.start <= side:
        return [block]
    first, second = slice(span.start, middle := (span.start + span.stop) // 2), slice(middle, span.stop)
    upper, lower = (staircase(Block(half, half, "causal"), side) for half in (first, second))
    return [*upper, Block(second, first, "full"), *lower]


def _tiles(span: slice) -> list[slice]:
    return [slice(start, min(start + TILE, span.stop)) for start in range(span.start, span.stop, TILE)]


def _halves(span: slice) -> list[slice]:
    middle = (span.start + span.stop) // 2
    return [span] if span.stop - span.start <= TILE else [slice(span.start, middle), slice(middle, span.stop)]
