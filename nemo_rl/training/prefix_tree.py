"""Reads the shape of prefix trees in depth-first order from their tokens' positions, which are in host memory.

A token's position is its depth, and its parent is the last token before it whose position is one lower. A token at
position 0 starts a new tree.
"""

from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Segment:
    """A chain of tokens that branches nowhere but after its last. Its descendants follow it, up to the offset `end`."""

    offsets: range
    end: int


@dataclass(frozen=True)
class Paths:
    """Every path from a root to a leaf, for layers that can only read a chain.

    Attributes:
        offsets: the paths' tokens, one path after the other.
        lengths: the number of tokens in each path.
        copies: for each token of the trees, the index in `offsets` of one of its copies.
    """

    offsets: Tensor
    lengths: list[int]
    copies: Tensor


def runs(positions: Tensor) -> list[tuple[range, int]]:
    """Return (offsets, first position) for each longest run of tokens in which each is the parent of the next."""
    depths = positions.numpy()
    bounds = [0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist(), len(depths)]
    return [(range(start, stop), int(depths[start])) for start, stop in pairwise(bounds) if start < stop]


def _walk(positions: Tensor) -> list[tuple[list[range], range]]:
    """Return each run after the path that leads to it, which is given as ranges of offsets."""
    found: list[tuple[list[range], range]] = []
    path: list[tuple[range, int]] = []
    for run, position in runs(positions):
        path = [(offsets[: position - first], first) for offsets, first in path if first < position]
        found.append(([offsets for offsets, _ in path], run))
        path.append((run, position))
    return found


def segments(positions: Tensor) -> list[Segment]:
    """Cut the trees into segments, in order. A key is seen by the queries from itself to its segment's `end`."""
    ends: dict[int, int] = {}  # by the offset at which a segment stops
    for path, run in _walk(positions):
        ends |= dict.fromkeys((offsets.stop for offsets in (*path, run)), run.stop)
    return [Segment(range(start, stop), ends[stop]) for start, stop in pairwise([0, *sorted(ends)])]


def parents(positions: Tensor) -> Tensor:
    """Return the offset of each token's parent, or -1 for a root."""
    found, walk = torch.arange(-1, len(positions) - 1), _walk(positions)
    found[[run.start for _, run in walk]] = torch.tensor([path[-1][-1] if path else -1 for path, _ in walk])
    return found


def paths(positions: Tensor) -> Paths:
    """List the paths. Each run ends in a leaf, so there is one path for each."""
    pieces, lengths, copies, total = [], [], [], 0
    for path, run in _walk(positions):
        pieces += [torch.arange(offsets.start, offsets.stop) for offsets in (*path, run)]
        lengths.append(sum(map(len, path)) + len(run))
        total += lengths[-1]
        copies.append(torch.arange(total - len(run), total))
    return Paths(torch.cat(pieces), lengths, torch.cat(copies))


def padded_paths(positions: Tensor) -> tuple[list[Tensor], Tensor]:
    """Stack the paths into a few [paths, longest] tables of offsets, so that a causal layer can take many at once.

    Each path is padded at its end, to less than twice its length. The second result has, for each token, the index of
    one of its copies in the tables, once those are flattened and joined.
    """
    found = paths(positions)
    places = sorted(torch.arange(len(found.offsets)).split(found.lengths), key=len)
    alike = groupby(places, key=lambda path: len(path).bit_length())
    tables = [pad_sequence(list(group), batch_first=True, padding_value=-1) for _, group in alike]
    joined = torch.cat([table.flatten() for table in tables])
    return [found.offsets[table] for table in tables], joined.argsort()[-len(found.offsets) :][found.copies]
