"""Packs a batch into micro-batches for each data-parallel rank, balancing tokens and keeping groups together.

A group's samples share their common prefix, which is computed once. The trunk is a further prefix that all samples of
the batch share, such as a system prompt. A unit is a sample, or a preference pair, and is never split, even
if it is a tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch import Batch, Image
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.training.packed_sequence import PrefixTree
from nemo_rl.training.prefix_tree import runs

# Sharing a shorter trunk would save less than its extra block of attention costs.
SHORTEST_TRUNK = 8


@dataclass(frozen=True)
class MicroBatchBudget:
    """The most tokens and units that one micro-batch may hold. A unit that exceeds it gets a micro-batch of its own."""

    tokens: float = float("inf")
    units: float = float("inf")

    @classmethod
    def of(cls, policy: PolicyConfig, *, gradient: bool) -> "MicroBatchBudget":
        """Return the budget that the recipe sets, or else the fixed default."""
        samples = policy.train_micro_batch_size
        if not gradient:
            samples = policy.logprob_batch_size or samples
        if (cfg := policy.token_budget) is None:
            return cls(units=samples)
        tokens = cfg.train_mb_tokens
        if not gradient:
            tokens = cfg.logprob_mb_tokens or (None if policy.logprob_batch_size else tokens)
        return cls(tokens=tokens or samples * policy.max_total_sequence_length)


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass.

    `indices` are their places in the whole batch. It is empty in a dummy micro-batch, which only keeps a rank in step
    with the others.
    """

    batch: Batch
    trees: list[PrefixTree]
    indices: list[int]

    @property
    def tokens(self) -> int:
        """The number of tokens to compute, in which a shared token counts once."""
        shared = sum((tree.samples - 1) * tree.prefix + tree.trunk for tree in self.trees) - self.trees[0].trunk
        return len(self.batch.mask) - shared


@dataclass
class _Piece:
    """Units of one group that share a prefix in one micro-batch."""

    prefix: int
    tokens: int
    units: list[list[int]]


def plan(
    batch: Batch, units: Sequence[list[int]], ranks: int, budget: MicroBatchBudget, share_prefixes: bool
) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches for `units`. Dummies give all ranks the same number, as collectives require."""
    lengths: list[int] = batch.lengths.tolist()
    trunk, groups = _groups(batch, units, share_prefixes)
    budget = MicroBatchBudget(budget.tokens - trunk, budget.units)
    total = sum(prefix - trunk + sum(lengths[i] - prefix for unit in group for i in unit) for prefix, group in groups)
    most = min(budget.tokens, total / ranks)  # a group is split rather than leave a rank idle

    pieces: list[_Piece] = []
    for prefix, group in groups:
        for number, unit in enumerate(group):
            own = sum(lengths[i] - prefix for i in unit)
            if number == 0 or pieces[-1].tokens + own > most or len(pieces[-1].units) >= budget.units:
                pieces.append(_Piece(prefix, prefix - trunk, []))
            pieces[-1].tokens += own
            pieces[-1].units.append(unit)

    # First-fit decreasing: each piece goes to the rank with the fewest tokens, and to its first micro-batch with room.
    loads = [0] * ranks
    bins: list[list[list[_Piece]]] = [[] for _ in range(ranks)]
    room: list[list[MicroBatchBudget]] = [[] for _ in range(ranks)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        rank = loads.index(min(loads))
        loads[rank] += piece.tokens
        fits = (
            at for at, left in enumerate(room[rank]) if piece.tokens <= left.tokens and len(piece.units) <= left.units
        )
        if (at := next(fits, len(bins[rank]))) == len(bins[rank]):
            bins[rank].append([])
            room[rank].append(budget)
        bins[rank][at].append(piece)
        room[rank][at] = MicroBatchBudget(room[rank][at].tokens - piece.tokens, room[rank][at].units - len(piece.units))

    filler = MicroBatch(Batch.from_lists([[0, 0]], [[False, False]]), [PrefixTree(1, 0)], [])
    passes = max(map(len, bins))
    return [[_micro_batch(batch, pieces, trunk) for pieces in own] + [filler] * (passes - len(own)) for own in bins]


def _micro_batch(batch: Batch, pieces: list[_Piece], trunk: int) -> MicroBatch:
    indices = [index for piece in pieces for unit in piece.units for index in unit]
    trees = [PrefixTree(sum(map(len, piece.units)), piece.prefix, trunk) for piece in pieces]
    return MicroBatch(batch.select(indices), trees, indices)


def segments(batch: Batch, units: Sequence[list[int]], less_last: bool = False) -> list[tuple[int, int]]:
    """Return (start position, end position) of each run of tokens that must be computed if all prefixes are shared.

    With `less_last`, each path's last token is left out, since it predicts nothing.
    """
    lengths, (trunk, groups) = batch.lengths.tolist(), _groups(batch, units, True)
    samples = [(i, prefix) for prefix, group in groups for unit in group for i in unit]
    if batch.has_trees:
        positions = batch.rows("positions")
        own = [(first, first + len(run)) for i, prefix in samples for run, first in runs(positions[i][prefix:])]
    else:
        own = [(prefix, lengths[i]) for i, prefix in samples]
    return [(0, trunk), *((trunk, prefix) for prefix, _ in groups), *((first, end - less_last) for first, end in own)]


def _groups(batch: Batch, units: Sequence[list[int]], share: bool) -> tuple[int, list[tuple[int, list[list[int]]]]]:
    """Return the trunk's length, and (prefix length, units) for each group."""
    if not (share and units):
        return 0, [(0, [unit]) for unit in units]
    by_group: dict[int, list[list[int]]] = {}
    group_ids = batch.samples["group"].tolist()
    for unit in units:
        by_group.setdefault(group_ids[unit[0]], []).append(unit)
    unshared = batch.mask
    if batch.has_trees:  # only the first path of a tree can be shared
        unshared = unshared | (batch.positions != torch.arange(len(unshared)) - batch.per_token(batch.starts))
    ids, masks = batch.rows("token_ids"), unshared.split(batch.lengths.tolist())
    members = [[index for unit in group for index in unit] for group in by_group.values()]
    prefixes = [_common_prefix([ids[i] for i in indices], [masks[i] for i in indices]) for indices in members]
    if batch.images:
        prefixes = [_cut_at_images([batch.images[i] for i in g], n) for g, n in zip(members, prefixes, strict=True)]
    everyone = [index for indices in members for index in indices]
    trunk = 0 if batch.images else _common_prefix([ids[i] for i in everyone], [masks[i] for i in everyone])
    trunk = trunk if trunk >= SHORTEST_TRUNK else 0
    return trunk, [(max(prefix, trunk), group) for prefix, group in zip(prefixes, by_group.values(), strict=True)]


def _cut_at_images(images: list[tuple[Image, ...]], prefix: int) -> int:
    """Shorten `prefix` so that it splits no image and holds none that differs between the samples.

    Comparing token ids is not enough, because different images have the same placeholder ids.
    """
    common = set(images[0]).intersection(*images)
    own = (image for sample in images for image in sample if image not in common or image.places[-1] >= prefix)
    return min([prefix, *(image.places[0] for image in own)])


def _common_prefix(ids: list[Tensor], masks: list[Tensor]) -> int:
    """Count the leading tokens that are equal in all samples and true in no mask. Group ids are not trusted."""
    if len(ids) == 1:
        return 0
    common = min(map(len, ids)) - 1
    for tokens, unshared in zip(ids, masks, strict=True):
        if len(apart := ((tokens[:common] != ids[0][:common]) | unshared[:common]).nonzero()):
            common = int(apart[0])
    return common
