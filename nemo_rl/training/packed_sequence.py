"""Packs a micro-batch into one sequence, and attends over it.

The packed sequence is a list of prefix trees in depth-first order. That one description serves sequence packing, prefix
sharing, samples that branch and context parallelism (CP). An offset is an index into the packed sequence, and a
position is a token's depth in its tree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl.batch import Batch, to_device
from nemo_rl.kernels.attention.blocks import AttentionSpan, TokenShard
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.parallel.collectives import all_to_all, gather_from_sequence_parallel_region
from nemo_rl.parallel.ring_attention import RingAttention
from nemo_rl.training import prefix_tree

# Padding is cut into samples no longer than this, so that it has no position that the model lacks.
_LONGEST_PADDING = 128


@dataclass(frozen=True)
class PrefixTree:
    """A run of `samples` consecutive samples that begin with the same `prefix` tokens, which are packed only once.

    The first `trunk` of those tokens, such as a system prompt, are also shared with every other tree of the sequence.
    """

    samples: int
    prefix: int
    trunk: int = 0


@dataclass(frozen=True)
class PackedSequence:
    """A micro-batch as one packed sequence.

    The trunk comes first. Each tree then has the rest of its prefix, followed by each of its samples' own tokens.
    A sample's branch that leaves the prefix or the trunk midway follows all that continue them further. Padding comes
    last. In the shapes below, `length` is the packed length and `tokens` is the batch's number of tokens.
    """

    token_ids: Tensor  # [length]
    positions: Tensor  # [length] each token's depth, which is its index in its sample if that is a chain
    offsets: Tensor  # [tokens] where each token of the batch stands in the packed sequence
    owners: Tensor  # [length] the first token of the batch that stands at each offset; 0 for padding
    lengths: list[int]  # of the samples
    attention_spans: list[AttentionSpan]

    @classmethod
    def of(cls, batch: Batch, trees: Sequence[PrefixTree], multiple: int = 1, shortest: int = 0) -> "PackedSequence":
        """Pack a batch, and pad it to a length that `multiple` divides and that is at least `shortest`."""
        lengths: list[int] = batch.lengths.tolist()
        depths, trunk = batch.positions, trees[0].trunk
        remaining = pairwise(accumulate(lengths, initial=0))
        copy_of = torch.arange(len(depths))  # for each token of the batch, the one that is packed in its place
        pieces = [((-1, 0), range(trunk))]  # ranges of the batch's tokens, each after the key that sorts it depth-first
        for number, tree in enumerate(trees):
            samples = list(islice(remaining, tree.samples))
            prefix = range(samples[0][0] + trunk, samples[0][0] + tree.prefix)
            pieces.append(((number, -tree.prefix), prefix))
            shared = torch.cat([torch.arange(trunk), torch.arange(prefix.start, prefix.stop)])
            for start, stop in samples:
                own, kept = range(start + tree.prefix, stop), tree.prefix
                copy_of[start : own.start] = shared
                for run, position in prefix_tree.runs(depths[own.start : stop]):
                    kept = min(kept, position)  # how many of the shared tokens this run continues
                    pieces.append(((number if kept >= trunk else len(trees), -kept), own[run.start : run.stop]))
        pieces.sort(key=lambda piece: piece[0])
        owners = torch.cat([torch.arange(tokens.start, tokens.stop) for _, tokens in pieces])
        offsets = torch.empty_like(copy_of).index_copy_(0, owners, torch.arange(len(owners)))[copy_of]

        padding = torch.arange(max(-len(owners) % multiple, shortest - len(owners)))
        positions = torch.cat([depths[owners], padding % _LONGEST_PADDING])
        owners = torch.cat([owners, torch.zeros_like(padding)])
        return cls(batch.tokens["token_ids"][owners], positions, offsets, owners, lengths, _attention_spans(positions))

    def to(self, device: torch.device) -> "PackedSequence":
        ids, positions, offsets, owners = (
            to_device(x, device) for x in (self.token_ids, self.positions, self.offsets, self.owners)
        )
        return PackedSequence(ids, positions, offsets, owners, self.lengths, self.attention_spans)


def _attention_spans(positions: Tensor) -> list[AttentionSpan]:
    return [
        AttentionSpan(queries, segment.offsets)
        for segment in prefix_tree.segments(positions)
        for queries in (segment.offsets, range(segment.offsets.stop, segment.end))
        if queries
    ]


class PackedAttender:
    """Blockwise attention over a packed sequence, which the CP ranks of `group` divide. It is planned on the host.

    Args:
        packed: the sequence, in host memory. It is kept as `host_packed`, and `packed` is its copy on `device`.
        shards: for each rank of `group`, the ascending offsets of its tokens, in host memory. This rank's are kept as
            `host_token_indices`, and `local_token_indices` is their copy on `device`.
        ulysses: whether CP exchanges heads (Ulysses) instead of passing keys and values round a ring.
        implementation: the recipe's `attn_implementation`, which limits the choice of kernels.
    """

    def __init__(
        self,
        packed: PackedSequence,
        shards: Sequence[Tensor],
        device: torch.device,
        group: ProcessGroup | None = None,
        ulysses: bool = False,
        implementation: str | None = None,
    ) -> None:
        self.host_packed, self.host_token_indices = packed, shards[group.rank() if group else 0]
        self.packed, self.local_token_indices = packed.to(device), to_device(self.host_token_indices, device)
        self.routes: dict[int, Tensor] = {}  # by layer: the [local tokens, k] experts to replay, or those just chosen
        self.received: Tensor | None = None  # the hidden states that the previous pipeline stage sent
        self._shards, self._spans, self._implementation = shards, list(packed.attention_spans), implementation
        self._group, self._ulysses = group, group is not None and ulysses
        gathered = torch.cat(list(shards))
        self._gathered_indices, self._packed_order = to_device(gathered, device), to_device(gathered.argsort(), device)

    def shifted(self, tokens: int) -> "PackedAttender":
        """Return an attender for the samples without their first `tokens` tokens, each of which then stands alone."""
        positions = (self.host_packed.positions - tokens).clamp(min=0)
        packed = replace(self.host_packed, positions=positions, attention_spans=_attention_spans(positions))
        return type(self)(packed, self._shards, self.local_token_indices.device, self._group, self._ulysses)

    def gather(self, hidden: Tensor, dim: int) -> Tensor:
        """Join the CP ranks' states, whose tokens lie along `dim`, into those of the whole packed sequence."""
        if not self._group:
            return hidden
        return gather_from_sequence_parallel_region(hidden, self._group, dim).index_select(dim, self._packed_order)

    def extend(self, attention_spans: Sequence[AttentionSpan]) -> None:
        """Add attention spans, such as those of images that attend both ways. Call it before the first layer runs."""
        self._spans += attention_spans

    @cached_property
    def _ring(self) -> RingAttention:
        positions, device = self.host_packed.positions, self.local_token_indices.device
        parts = [torch.arange(len(positions))] if self._ulysses else self._shards
        shards = [TokenShard(offsets.tolist(), positions[offsets].tolist()) for offsets in parts]
        return RingAttention(self._spans, shards, None if self._ulysses else self._group, device, self._implementation)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        return self.attend_blockwise(query, key, value, spec)

    def attend_blockwise(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend with the blockwise kernels, which also take each head's attention sink."""
        if self._group and self._ulysses:
            sinks = None if sinks is None else sinks.chunk(self._group.size())[self._group.rank()]
            attend = partial(self._ring.attend, spec=spec, sinks=sinks)
            return ulysses(attend, (query, key, value), self._group, self._gathered_indices, self._packed_order)
        return self._ring.attend(query, key, value, spec, sinks).transpose(1, 2)

    @cached_property
    def paths(self) -> prefix_tree.Paths:
        """The paths of the packed sequence, on the device. Padding has none, and is given its first token's copy."""
        host, device = self.host_packed, self.local_token_indices.device
        paths = prefix_tree.paths(host.positions[: int(host.offsets.max()) + 1])
        copies = torch.nn.functional.pad(paths.copies, (0, len(host.positions) - len(paths.copies)))
        return replace(paths, offsets=to_device(paths.offsets, device), copies=to_device(copies, device))

    @cached_property
    def padded_paths(self) -> tuple[list[Tensor], Tensor]:
        """`prefix_tree.padded_paths` of the packed sequence, on the device."""
        tables, copies = prefix_tree.padded_paths(self.host_packed.positions)
        device = self.local_token_indices.device
        return [to_device(table, device) for table in tables], to_device(copies, device)

    def per_sample(self, layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on each full sample, or each path of a tree, so that no state passes between them.

        `hidden` and the result are [1, local tokens, hidden].
        """
        chains = self.gather(hidden, 1).index_select(1, self.paths.offsets).split(self.paths.lengths, dim=1)
        outputs = torch.cat([layer(chain) for chain in chains], dim=1)
        return outputs.index_select(1, self.paths.copies[self.local_token_indices])


def ulysses(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    group: ProcessGroup,
    gathered_indices: Tensor,
    packed_order: Tensor,
) -> Tensor:
    """Ulysses attention: exchange a shard of the tokens for a shard of the heads, attend, and exchange back.

    `inputs` are [1, heads, local tokens, dim] queries, keys and values, and the result is [1, local tokens, heads,
    dim]. `gathered_indices` has the offsets of all ranks' tokens in rank order, and `packed_order` is the inverse
    permutation.
    """
    (query, key, value), size = inputs, group.size()
    even = [1] * size
    copies = size // math.gcd(size, key.shape[1])

    def to_heads(x: Tensor) -> Tensor:
        x = all_to_all(x[0].unflatten(0, (size, -1)), group, even, even)  # [rank, heads, tokens, dim]
        return x.transpose(0, 1).flatten(1, 2).index_select(1, packed_order)[None]

    key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
    output = attend(to_heads(query), to_heads(key), to_heads(value))[0]
    output = output.index_select(1, gathered_indices).unflatten(1, (size, -1)).transpose(0, 1)
    return all_to_all(output, group, even, even).flatten(0, 1).transpose(0, 1)[None]
