"""The flat token layout: one row, and one description of it that serves packing, sharing and context parallelism."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl.batch import Batch
from nemo_rl.models.attention.blocks import Reach, Shard
from nemo_rl.models.attention.ring import Ring
from nemo_rl.models.hook import AttentionSpec
from nemo_rl.models.parallel.collectives import all_to_all, gather_for_parts, gather_replicated


@dataclass(frozen=True)
class Tree:
    """The next `samples` samples of a batch begin with the same `prefix` tokens, which stand once in the row.

    The first `trunk` of them, such as a system prompt, are those of every other tree in the row as well.
    """

    samples: int
    prefix: int
    trunk: int = 0


@dataclass(frozen=True)
class Row:
    """Samples as one row: the trunk; the rest of each tree's prefix, then its samples' own tokens; and padding."""

    token_ids: Tensor  # [row]
    positions: Tensor  # [row] each token's position in its sample
    offsets: Tensor  # [tokens] where each token of the batch stands in the row
    owners: Tensor  # [row] the first token of the batch that stands at each offset; 0 for padding
    lengths: list[int]  # of the samples
    reaches: list[Reach]

    @classmethod
    def of(cls, batch: Batch, trees: Sequence[Tree], multiple: int = 1) -> "Row":
        """Lay a batch out in a row whose length `multiple` divides."""
        lengths: list[int] = batch.lengths.tolist()
        offsets: list[int] = []
        owners: list[int] = []
        positions: list[int] = []
        reaches: list[Reach] = []

        def append(first: int, last: int) -> range:
            """Add positions `first` to `last` of the current sample as a causal segment."""
            span = range(len(positions), len(positions) + last - first)
            owners.extend(range(len(offsets) + first, len(offsets) + last))
            positions.extend(range(first, last))
            reaches.append(Reach(span, span))
            return span

        remaining, trunk = iter(lengths), append(0, trees[0].trunk)
        for tree in trees:
            prefix = append(len(trunk), tree.prefix)
            for _ in range(tree.samples):
                own = append(tree.prefix, next(remaining))
                offsets.extend([*trunk, *prefix, *own])
            reaches.append(Reach(range(prefix.stop, len(positions)), prefix))
        reaches.append(Reach(range(trunk.stop, len(positions)), trunk))
        padding = append(0, -len(positions) % multiple)
        owners[padding.start :] = [0] * len(padding)

        ids = batch.tokens["token_ids"]
        as_tensor = ids.new_tensor
        return cls(
            ids[as_tensor(owners)], as_tensor(positions), as_tensor(offsets), as_tensor(owners), lengths, reaches
        )


class RowAttender:
    """Attention over a row, of which this rank holds the offsets `held` and the rest of `group` holds the others."""

    def __init__(self, row: Row, held: Tensor, group: ProcessGroup | None = None, ulysses: bool = False) -> None:
        self.row, self.held = row, held
        self.routes: dict[int, Tensor] = {}  # by layer: [held tokens, k] experts to replay, or those that were chosen
        self.received: Tensor | None = None  # the hidden states that the previous pipeline stage sent
        self._group, self._ulysses = group, ulysses
        self._all_held = gather_replicated(held, group, 0) if group else held  # in the order of a gather
        self._in_row_order = self._all_held.argsort()
        ring = group if not ulysses else None
        parts = self._all_held.chunk(ring.size()) if ring else [self._all_held[self._in_row_order]]
        shards = [Shard(offsets.tolist(), row.positions[offsets].tolist()) for offsets in parts]
        self._ring = Ring(row.reaches, shards, ring, held.device)

    def extend(self, reaches: Sequence[Reach]) -> None:
        """Let tokens see more than the row says. It must come before the first layer."""
        self._ring.reaches += reaches

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if not (self._ulysses and self._group):
            return self._ring.attend(query, key, value, spec).transpose(1, 2)
        # Ulysses: swap a shard of the tokens under all heads for all the tokens under a shard of the heads.
        group, size = self._group, self._group.size()
        even = [1] * size
        copies = size // math.gcd(size, key.shape[1])

        def to_heads(x: Tensor) -> Tensor:
            x = all_to_all(x[0].unflatten(0, (size, -1)), group, even, even)  # [rank, heads, tokens, dim]
            return x.transpose(0, 1).flatten(1, 2).index_select(1, self._in_row_order)[None]

        key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
        output = self._ring.attend(to_heads(query), to_heads(key), to_heads(value), spec)[0]
        output = output.index_select(1, self._all_held).unflatten(1, (size, -1)).transpose(0, 1)
        return all_to_all(output, group, even, even).flatten(0, 1).transpose(0, 1)[None]

    def per_sample(self, layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on each whole sample, so that no state crosses between them. [1, held, hidden]."""
        if self._group:
            hidden = gather_for_parts(hidden, self._group, 1).index_select(1, self._in_row_order)
        samples = hidden.index_select(1, self.row.offsets).split(self.row.lengths, dim=1)
        return torch.cat([layer(sample) for sample in samples], dim=1).index_select(1, self.row.owners[self.held])
