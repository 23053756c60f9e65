"""Packs a batch into micro-batches for each data-parallel rank, balancing tokens and keeping groups together.

A group's samples share their common prefix, which is computed once. The trunk is a further prefix that all samples of
the batch share, such as a system prompt. A unit is a sample, or a preference pair, and is never split, even
if it is a tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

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


@dataclass(slots=True)
class _Piece:
    """Units of one group that share a prefix in one micro-batch."""

    prefix: int
    tokens: int
    units: list[list[int]]


class Share(Sequence[MicroBatch]):
    """One rank's micro-batches. They are cut, and stored tokens fetched, where they are first read: on the worker.

    Attributes:
        indices: those of each micro-batch.
    """

    def __init__(self, batch: Batch, bins: list[list[_Piece]], trunk: int) -> None:
        self.indices = [[index for piece in pieces for unit in piece.units for index in unit] for pieces in bins]
        # As tuples, which are pickled many times as fast as objects.
        self._trees = [[(sum(map(len, piece.units)), piece.prefix, trunk) for piece in pieces] for pieces in bins]
        samples = [index for own in self.indices for index in own]
        self._batch = batch.select(samples) if samples else None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self._micro_batches[index]

    @cached_property
    def _micro_batches(self) -> list[MicroBatch]:
        batch, self._batch, micro_batches, end = self._batch and self._batch.fetched(), None, [], 0
        for indices, trees in zip(self.indices, self._trees, strict=True):
            if batch and indices:
                own = batch.select(range(end, end := end + len(indices)))
                micro_batches.append(MicroBatch(own, [PrefixTree(*tree) for tree in trees], indices))
            else:
                micro_batches.append(MicroBatch(Batch.from_lists([[0, 0]], [[False, False]]), [PrefixTree(1, 0)], []))
        return micro_batches


def plan(
    batch: Batch, units: Sequence[list[int]], ranks: int, budget: MicroBatchBudget, share_prefixes: bool
) -> list[Share]:
    """Return each rank's micro-batches for `units`. Dummies give all ranks the same number, as collectives require."""
    lengths: list[int] = batch.lengths.tolist()
    trunk, groups = _groups(batch, units, share_prefixes)
    budget = MicroBatchBudget(budget.tokens - trunk, budget.units)
    sizes = [[sum(map(lengths.__getitem__, unit)) - prefix * len(unit) for unit in group] for prefix, group in groups]
    total = sum(prefix - trunk for prefix, _ in groups) + sum(map(sum, sizes))
    most = min(budget.tokens, total / ranks)  # a group is split rather than leave a rank idle

    pieces: list[_Piece] = []
    for (prefix, group), own_sizes in zip(groups, sizes, strict=True):
        for number, (unit, own) in enumerate(zip(group, own_sizes, strict=True)):
            if number == 0 or pieces[-1].tokens + own > most or len(pieces[-1].units) >= budget.units:
                pieces.append(_Piece(prefix, prefix - trunk, []))
            pieces[-1].tokens += own
            pieces[-1].units.append(unit)

    loads = [0] * ranks
    by_rank: list[list[_Piece]] = [[] for _ in range(ranks)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        by_rank[rank := loads.index(min(loads))].append(piece)
        loads[rank] += piece.tokens
    bins = [_first_fit(own, budget) for own in by_rank]
    passes = max(map(len, bins))
    return [Share(batch, own + [[]] * (passes - len(own)), trunk) for own in bins]


def _first_fit(pieces: list[_Piece], budget: MicroBatchBudget) -> list[list[_Piece]]:
    """Put each of the pieces, which come largest first, into the first micro-batch with room for it."""
    bins: list[list[_Piece]] = []
    tokens_left, units_left = (np.full(len(pieces), float(n)) for n in (budget.tokens, budget.units))
    for piece in pieces:
        at = len(bins)
        if 2 * piece.tokens <= budget.tokens:  # else no earlier piece, being as large, has left room
            fits = (tokens_left[: at + 1] >= piece.tokens) & (units_left[: at + 1] >= len(piece.units))
            fits[-1] = True  # a new micro-batch takes any piece
            at = int(fits.argmax())
        if at == len(bins):
            bins.append([])
        bins[at].append(piece)
        tokens_left[at] -= piece.tokens
        units_left[at] -= len(piece.units)
    return bins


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
    prompts = batch.prompts()
    members = [[index for unit in group for index in unit] for group in by_group.values()]
    prefixes = [_common_prefix([prompts[i] for i in indices]) for indices in members]
    if batch.images:
        prefixes = [_cut_at_images([batch.images[i] for i in g], n) for g, n in zip(members, prefixes, strict=True)]
    everyone = [index for indices in members for index in indices]
    trunk = 0 if batch.images else _common_prefix([prompts[i] for i in everyone])
    trunk = trunk if trunk >= SHORTEST_TRUNK else 0
    return trunk, [(max(prefix, trunk), group) for prefix, group in zip(prefixes, by_group.values(), strict=True)]


def _cut_at_images(images: list[tuple[Image, ...]], prefix: int) -> int:
    """Shorten `prefix` so that it splits no image and holds none that differs between the samples.

    Comparing token ids is not enough, because different images have the same placeholder ids.
    """
    common = set(images[0]).intersection(*images)
    own = (image for sample in images for image in sample if image not in common or image.places[-1] >= prefix)
    return min([prefix, *(image.places[0] for image in own)])


def _common_prefix(prompts: list[np.ndarray]) -> int:
    """Count the leading ids that are equal in all the prompts. Group ids are not trusted."""
    if len(prompts) == 1:
        return 0
    common = min(map(len, prompts))
    for ids in {id(own): own for own in prompts}.values():
        if ids is not prompts[0] and len(apart := np.flatnonzero(ids[:common] != prompts[0][:common])):
            common = int(apart[0])
    return common
