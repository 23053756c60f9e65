"""Turns the scheduler's steps into the tables that attention reads. They are NumPy arrays, made on the host."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.generation.engines.builtin.scheduler import Chunk
from nemo_rl.kernels.paged_attention import PAGE_SIZE

type IntArray = NDArray[np.integer]

PREFILL_TILE, SHARED_TILE = 64, 16
"""The most queries in a tile of a prefill, and in one on a shared prompt. A GPU runs tiles side by side, so a system
prompt that all samples share must not become a single one."""
PART_KEYS = 256
"""In decoding, a sample's keys are cut at multiples of this, and after its prompt's last full page. The cuts depend on
the sample alone, and so the rounding of its attention does not depend on who else is in the batch."""


def page_table(samples: Sequence[Sample], group: int, rows: int, width: int) -> IntArray:
    table = np.zeros((rows, width), np.int32)
    for row, sample in enumerate(samples):
        table[row, : len(sample.pages[group])] = sample.pages[group]
    return table


def prefill_tiles(chunks: Sequence[Chunk]) -> IntArray:
    """Each token is in one tile, which has all its keys."""
    tiles, first = [], 0
    for row, chunk in enumerate(chunks):
        for at in range(0, len(chunk.span), PREFILL_TILE):
            tiles.append((first + at, min(PREFILL_TILE, len(chunk.span) - at), row, 0, chunk.span.stop, 0))
        first += len(chunk.span)
    return np.array(tiles, np.int32)


def most_parts(length: int) -> int:
    """Into how many parts the keys of a sample of up to `length` tokens are cut."""
    return -(-length // PART_KEYS) + 1


def decode_tiles(
    pages: IntArray, prompts: IntArray, first_key: IntArray, end_key: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    """The tiles on prompts, which neighbours share, those on each sample's own keys, and each sample's range of parts.

    Args:
        pages: [samples, width] the page table, whose width is a whole number of parts.
        prompts: [samples] the lengths of the prompts.
        first_key: [samples] the first key that a sample sees in any step of the burst.
        end_key: [samples] one more than the last.
    """
    shared = (prompts // PAGE_SIZE * PAGE_SIZE)[:, None]
    cuts = np.arange(0, end_key.max(), PART_KEYS)
    pages = pages[:, : len(cuts) * PART_KEYS // PAGE_SIZE]
    pages = np.where(np.arange(pages.shape[1]) * PAGE_SIZE < shared, pages, 0).reshape(len(pages), len(cuts), -1)

    ends = np.minimum(shared, cuts + PART_KEYS)
    needed = ends > np.maximum(cuts, first_key[:, None])
    joins = np.zeros((len(pages) + 1, len(cuts)), bool)  # whether a sample shares the tile of the one before it
    joins[1:-1] = needed[1:] & needed[:-1] & (pages[1:] == pages[:-1]).all(-1)
    rows = np.arange(len(joins))[:, None]
    joins &= (rows - np.maximum.accumulate(np.where(joins, 0, rows))) % SHARED_TILE > 0
    (part, row), (_, last_row) = (np.nonzero((needed & ~join).T) for join in (joins[:-1], joins[1:]))
    on_prompts = np.stack([row, last_row + 1 - row, row, cuts[part], ends[row, part], part], 1)

    def part_of(key: IntArray, split: IntArray) -> IntArray:
        return key // PART_KEYS + ((key >= split) & (split % PART_KEYS > 0))

    starts, ends = np.maximum(shared, cuts), np.minimum(end_key[:, None], cuts + PART_KEYS)
    row, cut = np.nonzero(ends > np.maximum(starts, first_key[:, None]))
    part = part_of(starts[row, cut], shared[row, 0])
    on_own = np.stack([row, np.ones_like(row), row, starts[row, cut], ends[row, cut], part], 1)
    return on_prompts, on_own, np.stack([part_of(first_key, shared[:, 0]), part_of(end_key - 1, shared[:, 0]) + 1], 1)
