"""The interface of every reader, and the limits that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

type Row = dict[str, Any]

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """What is wrong with the row at hand. Whoever knows its file and line turns this into a UserError."""


class Rows(ABC):
    """The rows of one file, in any order, without all being in memory."""

    _name: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def source(self, index: int) -> str:
        """`file:line`, or `file:row` for a format without lines."""
        return f"{self._name}:{index + 1}"


class MemoryRows(Rows):
    """Rows that code made."""

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self._name, self._rows = name, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        if not isinstance(row, dict):
            raise BadRow(f"a row must map column names to values, but this is {show(row)}")
        return row


def fold(name: Any) -> str:
    """A column's name without the differences that people do not mean: case, spaces and hyphens."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def show(value: Any) -> str:
    """A value, short enough for a message."""
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
