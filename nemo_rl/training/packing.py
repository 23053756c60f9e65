"""Cuts a batch into micro-batches for each data-parallel rank: balanced by tokens, with groups kept together."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_rl.batch import Batch, Image
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.attention.row import Tree

# A shorter start that all samples have in common saves less than its block of attention costs.
SHORTEST_TRUNK = 8


@dataclass(frozen=True)
class Budget:
    """What one micro-batch may hold. A single unit is always let through."""

    tokens: float = float("inf")
    units: float = float("inf")

    @classmethod
    def of(cls, policy: PolicyConfig, *, gradient: bool) -> "Budget":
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
    """Samples for one pass. `indices` says which of the batch they are, and is empty in a filler."""

    batch: Batch
    trees: list[Tree]
    indices: list[int]

    @property
    def tokens(self) -> int:
        """What it takes of a `Budget`, in which a shared token counts once."""
        shared = sum((tree.samples - 1) * tree.prefix + tree.trunk for tree in self.trees) - self.trees[0].trunk
        return len(self.batch.mask) - shared


@dataclass
class _Piece:
    """Units of one group that share a prefix in one micro-batch."""

    prefix: int
    tokens: int
    units: list[list[int]]


def plan(
    batch: Batch, units: Sequence[list[int]], ranks: int, budget: Budget, share_prefixes: bool
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches for the given units. Ranks work in step, so fillers make their numbers equal."""
    lengths: list[int] = batch.lengths.tolist()
    trunk, groups = _groups(batch, units, share_prefixes)
    budget = Budget(budget.tokens - trunk, budget.units)
    total = sum(prefix - trunk + sum(lengths[i] - prefix for unit in group for i in unit) for prefix, group in groups)
    most = min(budget.tokens, total / ranks)  # a group is parted rather than leave a rank idle

    pieces: list[_Piece] = []
    for prefix, group in groups:
        for number, unit in enumerate(group):
            own = sum(lengths[i] - prefix for i in unit)
            if number == 0 or pieces[-1].tokens + own > most or len(pieces[-1].units) >= budget.units:
                pieces.append(_Piece(prefix, prefix - trunk, []))
            pieces[-1].tokens += own
            pieces[-1].units.append(unit)

    # Largest first: to the rank with the fewest tokens, and there to the first micro-batch with room.
    loads = [0] * ranks
    bins: list[list[list[_Piece]]] = [[] for _ in range(ranks)]
    room: list[list[Budget]] = [[] for _ in range(ranks)]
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
        room[rank][at] = Budget(room[rank][at].tokens - piece.tokens, room[rank][at].units - len(piece.units))

    filler = MicroBatch(Batch.from_lists([[0, 0]], [[False, False]]), [Tree(1, 0)], [])
    passes = max(map(len, bins))
    return [[_micro_batch(batch, pieces, trunk) for pieces in own] + [filler] * (passes - len(own)) for own in bins]


def _micro_batch(batch: Batch, pieces: list[_Piece], trunk: int) -> MicroBatch:
    indices = [index for piece in pieces for unit in piece.units for index in unit]
    trees = [Tree(sum(map(len, piece.units)), piece.prefix, trunk) for piece in pieces]
    return MicroBatch(batch.select(indices), trees, indices)


def segments(batch: Batch, units: Sequence[list[int]], less_last: bool = False) -> list[tuple[int, int]]:
    """(first position, end) of each stretch of tokens that has to be computed, if all that can be shared is."""
    lengths, (trunk, groups) = batch.lengths.tolist(), _groups(batch, units, True)
    own = [(prefix, lengths[i] - less_last) for prefix, group in groups for unit in group for i in unit]
    return [(0, trunk), *((trunk, prefix) for prefix, _ in groups), *own]


def _groups(batch: Batch, units: Sequence[list[int]], share: bool) -> tuple[int, list[tuple[int, list[list[int]]]]]:
    """The trunk's length, and (prefix length, units) for each group."""
    if not (share and units):
        return 0, [(0, [unit]) for unit in units]
    by_group: dict[int, list[list[int]]] = {}
    group_ids = batch.samples["group"].tolist()
    for unit in units:
        by_group.setdefault(group_ids[unit[0]], []).append(unit)
    ids, masks = batch.rows("token_ids"), batch.rows("token_loss_mask")
    members = [[index for unit in group for index in unit] for group in by_group.values()]
    prefixes = [_common_prefix([ids[i] for i in indices], [masks[i] for i in indices]) for indices in members]
    if batch.images:
        prefixes = [_alike([batch.images[i] for i in own], size) for own, size in zip(members, prefixes, strict=True)]
    everyone = [index for indices in members for index in indices]
    trunk = 0 if batch.images else _common_prefix([ids[i] for i in everyone], [masks[i] for i in everyone])
    trunk = trunk if trunk >= SHORTEST_TRUNK else 0
    return trunk, [(max(prefix, trunk), group) for prefix, group in zip(prefixes, by_group.values(), strict=True)]


def _alike(images: list[tuple[Image, ...]], prefix: int) -> int:
    """`prefix`, up to the first image that it would cut or that a sample lacks. Unlike images have like token ids."""
    common = set(images[0]).intersection(*images)
    own = (image for sample in images for image in sample if image not in common or image.places[-1] >= prefix)
    return min([prefix, *(image.places[0] for image in own)])


def _common_prefix(ids: list[Tensor], masks: list[Tensor]) -> int:
    """How many leading tokens are the same in all samples and trained in none. Group ids alone are not trusted."""
    if len(ids) == 1:
        return 0
    common = min(map(len, ids)) - 1
    for tokens, trained in zip(ids, masks, strict=True):
        if len(apart := ((tokens[:common] != ids[0][:common]) | trained[:common]).nonzero()):
            common = int(apart[0])
    return common
