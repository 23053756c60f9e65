"""Chooses the rows that are held out for validation, and finds validation prompts that training has too."""

import logging
import math
from collections.abc import Iterator

import numpy as np

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.dataset import DatasetPart
from nemo_rl.data.sources import UNREAD, Source
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

type Indices = range | np.ndarray


def split(source: Source, config: DatasetConfig, seed: int, *, by_prompt: bool) -> tuple[Indices, Indices]:
    """Return the indices of the training rows, in file order, and of the held-out rows.

    The held-out rows are in random order, so that any prefix of them is a fair sample. With `by_prompt`, rows that have
    the same prompt stay on one side. If no two do, that changes nothing.
    """
    size, wanted = len(source), config.split_validation_size
    if not wanted:
        return range(size), range(0)
    key = f"{source.key}.split_validation_size={wanted:g}"
    count = int(wanted) if wanted >= 1 else math.ceil(round(wanted * size, 6))
    if count >= size:
        raise UserError(f"{key} leaves none of the {size:,} rows to train on; lower it")
    random = np.random.default_rng(seed % 2**64)
    held_out = random.choice(size, count, replace=False)
    if by_prompt and 1 < (distinct := len(np.unique(source.prompts))) < size:
        held_out, prompts = _whole_prompts(source.prompts, np.concatenate([held_out, random.permutation(size)]), count)
        logger.log(
            logging.WARNING if 2 * prompts <= len(held_out) else logging.INFO,
            f"{source.label} has {distinct:,} different prompts in {size:,} rows. A prompt's rows stay together, so "
            f"{key} holds out {prompts:,} prompt(s) in {len(held_out):,} row(s)",
        )
    return np.delete(np.arange(size, dtype=np.uint32), held_out), held_out


def _whole_prompts(prompts: np.ndarray, drawn: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Take the prompts of the `drawn` rows in turn until they have `count` rows. Return those, and how many prompts."""
    _, group, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    first_drawn = np.unique(group[drawn], return_index=True)[1]
    order = np.lexsort((first_drawn, sizes * (sizes > count)))  # A prompt with too many rows is a last resort.
    taken = order[: min(np.searchsorted(sizes[order].cumsum(), count) + 1, len(order) - 1)]
    rows = np.flatnonzero(np.isin(group, taken))
    rows = rows[np.argsort(group[rows], kind="stable")]
    # Each prompt's first row comes before any prompt's second, so that a limit on validation wastes no sample.
    copy = np.arange(len(rows)) - np.searchsorted(group[rows], group[rows])
    return rows[np.lexsort((first_drawn[group[rows]], copy))], len(taken)


def overlaps(train: list[DatasetPart], validation: list[DatasetPart]) -> Iterator[str]:
    """Yield a warning for each validation part and training part that have a prompt in common."""
    for held in validation:
        theirs = held.source.prompts[_index(held.rows)]
        for part in train:
            ours = part.source.prompts[_index(part.rows)]
            if len(shared := np.flatnonzero(np.isin(theirs, ours[np.isin(ours, theirs)]) & (theirs != UNREAD))):
                twin = part.rows[np.argmax(ours == theirs[shared[0]])]
                yield (
                    f"{len(shared):,} of the {len(theirs):,} validation rows of {held.source.key} have a prompt that "
                    f"{part.source.key} trains on, so validation may look better than it is: "
                    f"{held.source.where(int(held.rows[shared[0]]))} has that of {part.source.where(int(twin))}"
                )


def _index(rows: Indices) -> slice | np.ndarray:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows
