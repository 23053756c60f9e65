"""The flat token layout: one row, and one description of it that serves packing, sharing and context parallelism."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl.batch import Batch, to_device
from nemo_rl.models.attention.blocks import Reach, Shard
from nemo_rl.models.attention.ring import Ring
from nemo_rl.models.hook import AttentionSpec
from nemo_rl.models.parallel.collectives import all_to_all, gather_for_parts

# Padding is cut into samples no longer than this, so that it has no position that the model lacks.
_LONGEST_PADDING = 128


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
    def of(cls, batch: Batch, trees: Sequence[Tree], multiple: int = 1, shortest: int = 0) -> "Row":
        """Lay a batch out in a row of at least `shortest` tokens, whose length `multiple` divides."""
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
        real = len(positions)
        length = max(real + -real % multiple, shortest)
        while len(positions) < length:
            append(0, min(length - len(positions), _LONGEST_PADDING))
        owners[real:] = [0] * (length - real)

        ids = batch.tokens["token_ids"]
        as_tensor = ids.new_tensor
        return cls(
            ids[as_tensor(owners)], as_tensor(positions), as_tensor(offsets), as_tensor(owners), lengths, reaches
        )

    def to(self, device: torch.device) -> "Row":
        ids, positions, offsets, owners = (
            to_device(x, device) for x in (self.token_ids, self.positions, self.offsets, self.owners)
        )
        return Row(ids, positions, offsets, owners, self.lengths, self.reaches)


class RowAttender:
    """Attention over a row that the ranks of `group` divide among them. It is planned on the host.

    Args:
        row: in host memory. The attribute `row` is its copy on `device`, and `held` has this rank's offsets there.
        shards: for each rank of `group`, the ascending offsets that it holds, in host memory.
    """

    def __init__(
        self,
        row: Row,
        shards: Sequence[Tensor],
        device: torch.device,
        group: ProcessGroup | None = None,
        ulysses: bool = False,
    ) -> None:
        self.host_row, self.host_held = row, shards[group.rank() if group else 0]
        self.row, self.held = row.to(device), to_device(self.host_held, device)
        self.routes: dict[int, Tensor] = {}  # by layer: [held tokens, k] experts to replay, or those that were chosen
        self.received: Tensor | None = None  # the hidden states that the previous pipeline stage sent
        self._shards, self._reaches = shards, list(row.reaches)
        self._group, self._ulysses = group, group is not None and ulysses
        all_held = torch.cat(list(shards))  # in the order of a gather
        self._all_held, self._in_row_order = to_device(all_held, device), to_device(all_held.argsort(), device)

    def extend(self, reaches: Sequence[Reach]) -> None:
        """Let tokens see more than the row says. It must come before the first layer."""
        self._reaches += reaches

    @cached_property
    def _ring(self) -> Ring:
        positions, device = self.host_row.positions, self.held.device
        parts = [torch.arange(len(positions))] if self._ulysses else self._shards
        shards = [Shard(offsets.tolist(), positions[offsets].tolist()) for offsets in parts]
        return Ring(self._reaches, shards, None if self._ulysses else self._group, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        attend = partial(self._ring.attend, spec=spec)
        if self._group and self._ulysses:
            return ulysses(attend, (query, key, value), self._group, self._all_held, self._in_row_order)
        return attend(query, key, value).transpose(1, 2)

    def per_sample(self, layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on each whole sample, so that no state crosses between them. [1, held, hidden]."""
        if self._group:
            hidden = gather_for_parts(hidden, self._group, 1).index_select(1, self._in_row_order)
        samples = hidden.index_select(1, self.row.offsets).split(self.row.lengths, dim=1)
        return torch.cat([layer(sample) for sample in samples], dim=1).index_select(1, self.row.owners[self.held])


def ulysses(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    group: ProcessGroup,
    all_held: Tensor,
    in_row_order: Tensor,
) -> Tensor:
    """Swap a shard of the tokens under all heads for all the tokens under a shard of the heads, attend, and swap back.

    `inputs` are [1, heads, tokens, dim] queries, keys and values, and the result is [1, tokens, heads, dim]. `all_held`
    has the row offsets of all ranks' tokens in the order of a gather, and `in_row_order` is its inverse.
    """
    (query, key, value), size = inputs, group.size()
    even = [1] * size
    copies = size // math.gcd(size, key.shape[1])

    def to_heads(x: Tensor) -> Tensor:
        x = all_to_all(x[0].unflatten(0, (size, -1)), group, even, even)  # [rank, heads, tokens, dim]
        return x.transpose(0, 1).flatten(1, 2).index_select(1, in_row_order)[None]

    key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
    output = attend(to_heads(query), to_heads(key), to_heads(value))[0]
    output = output.index_select(1, all_held).unflatten(1, (size, -1)).transpose(0, 1)
    return all_to_all(output, group, even, even).flatten(0, 1).transpose(0, 1)[None]
