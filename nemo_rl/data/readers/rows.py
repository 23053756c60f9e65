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
    """The row that is being read is malformed. The caller that knows its file and line raises a `UserError`."""


class Rows(ABC):
    """Random access to the rows of one file, which need not all be in memory."""

    _name: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def source(self, index: int) -> str:
        """Return a row's place as `file:line`, or as `file:row` in a format that has no lines."""
        return f"{self._name}:{index + 1}"


class MemoryRows(Rows):
    """Rows held in a list, such as those that a function generated."""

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
    """Normalise a column's name, so that case, spaces and hyphens do not matter."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def show(value: Any) -> str:
    """Format a value for a message, shortening it if it is long."""
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
