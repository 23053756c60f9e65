"""A map-style dataset that joins the rows of several sources and tokenises each row when it is accessed."""

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nemo_rl.data.examples import Dropped, Example, Unusable
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

WARNINGS = 3
"""How many dropped rows are named for each reason."""
ROWS_TRIED = 1000


@dataclass
class DatasetPart:
    """The rows of one source that belong to a dataset, by index, and how many times each is repeated."""

    source: Source
    rows: range | np.ndarray
    repeat: int = 1

    def __len__(self) -> int:
        return len(self.rows) * self.repeat

    def __str__(self) -> str:
        size, whole = len(self.rows), len(self.source)
        rows = f"{size:,} rows" if size == whole else f"{size:,} of {whole:,} rows"
        return f"{self.source.label}, {rows}{f' × {self.repeat}' if self.repeat > 1 else ''} ({self.source.layout})"


class Dataset:
    """The concatenation of `parts`. Indexing it gives a tokenised example, or `Dropped` for an unusable row.

    It warns about the first few dropped rows for each reason, and about the first truncated one.
    """

    def __init__(self, parts: list[DatasetPart], encode: Callable[[Source, int], Example]) -> None:
        self.parts, self._encode = parts, encode
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self._named: dict[str, set[str]] = {}
        self._cut_announced = False
        self.description = " + ".join(map(str, parts))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example | Dropped:
        example = self.peek(index)
        if isinstance(example, Dropped):
            named = self._named.setdefault(example.reason, set())
            if len(named) < WARNINGS and example.source not in named:
                named.add(example.source)
                logger.warning(f"Dropped {example}" + ("; more like it are only counted" * (len(named) == WARNINGS)))
        elif getattr(example, "cut", False) and not self._cut_announced:
            self._cut_announced = True
            logger.warning(f"Cut {example.source} to the longest sequence allowed; more like it are only counted")
        return example

    def peek(self, index: int) -> Example | Dropped:
        """Return `self[index]` without logging a warning about a dropped or truncated row."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect.bisect_right(self._starts, index) - 1
        part = self.parts[number]
        row = int(part.rows[(index - self._starts[number]) % len(part.rows)])
        try:
            return self._encode(part.source, row)
        except Unusable as error:
            return Dropped(part.source.where(row), *error.args)

    def usable(self, limit: int | None = None) -> list[Example]:
        """Return the first `limit` examples that are not dropped, taking one from each part in turn."""
        examples, dropped = [], Counter()
        for index in self.interleaved():
            if limit is not None and len(examples) >= limit:
                break
            example = self[index]
            if isinstance(example, Dropped):
                dropped[example.reason] += 1
            else:
                examples.append(example)
        tried = len(examples) + dropped.total()
        if tried < len(self):
            logger.info(f"Using {len(examples):,} of {len(self):,} rows of {self.label}")
        for reason, count in dropped.items():
            logger.warning(f"Dropped {count:,} of {tried:,} rows of {self.label}: {reason}")
        if cut := sum(getattr(example, "cut", False) for example in examples):
            logger.warning(f"Cut {cut:,} of {tried:,} rows of {self.label}")
        return examples

    @property
    def label(self) -> str:
        return " + ".join(part.source.label for part in self.parts)

    def interleaved(self) -> Iterator[int]:
        """Yield every index once, taking one from each part in turn."""
        ranges = itertools.starmap(range, itertools.pairwise(self._starts))
        return (index for indices in itertools.zip_longest(*ranges) for index in indices if index is not None)

    def require_usable(self) -> None:
        """Raise `UserError` if all the rows of a part are dropped, judging by at most `ROWS_TRIED` of them."""
        for part, start in zip(self.parts, self._starts, strict=False):
            tried = evenly_spaced(len(part.rows), ROWS_TRIED)
            if all(isinstance(self.peek(start + index), Dropped) for index in tried):
                raise UserError(
                    f"none of the {len(tried):,} rows tried in {part.source.label} can be used. {self.peek(start)}"
                )


def evenly_spaced(size: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices below `size`, or all of them if there are no more than that."""
    return list(range(size)) if size <= count else [index * size // count for index in range(count)]
