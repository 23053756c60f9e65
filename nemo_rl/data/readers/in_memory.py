"""Reads a dataset that a user passed as an object, so that it gives the rows that a file of it would."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from PIL import Image

from nemo_rl.data.readers.arrow_files import ArrowRows, rows_to_read, without_nulls
from nemo_rl.data.readers.rows import MAX_NESTING, TOO_DEEP, BadRow, Row, Rows, show
from nemo_rl.errors import UserError

_HASHED_ROWS = 2_000_000


class PassedRows(Rows):
    """The rows of a `datasets.Dataset`, a DataFrame or a sequence of dicts. `name` is the argument that held it.

    Its `__name__` is what a stored recipe shows. It ends in a hash of the rows, so a resumed run notices other ones.
    """

    def __init__(self, name: str, dataset: Any) -> None:
        self._name, self._rows = name, _as_rows(name, dataset)
        digest = hashlib.sha256(str(len(self)).encode())
        for index in range(0, len(self), 1 + len(self) // _HASHED_ROWS):
            with suppress(BadRow):  # it is reported when the rows are checked
                digest.update(json.dumps(self[index], default=_identity, skipkeys=True).encode())
        self.__name__ = f"{name}_{digest.hexdigest()[:8]}"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        if not isinstance(row := self._rows[index], Mapping):
            raise BadRow(f"a row must be a dict of columns, such as {{'prompt': …}}, but this is {show(row)}")
        return row if isinstance(self._rows, Rows) else _plain(row)  # pyright: ignore[reportReturnType]

    @property
    def columns(self) -> list[str]:
        """The names of the first row's columns."""
        return list(row) if len(self) and isinstance(row := self._rows[0], Mapping) else []

    def source(self, index: int) -> str:
        return f"{self._name}[{index}]"


class _DatasetRows(ArrowRows):
    """A `datasets.Dataset` as it is stored: in its own order, with nothing copied and its images not decoded."""

    def __init__(self, name: str, dataset: Any) -> None:
        super().__init__(name, [])
        self._dataset, self._count = dataset.with_format("arrow"), rows_to_read(dataset.data)

    def __len__(self) -> int:
        return len(self._dataset)

    def _slice(self, index: int, *, ahead: bool) -> Any:
        return self._dataset[index : index + (self._count if ahead else 1)]


def _as_rows(name: str, dataset: Any) -> Any:
    """Return something that has a length, and gives a row for each index."""
    if _is_a(dataset, "datasets", "Dataset"):
        if dataset.format["type"] == "custom":  # a transform makes its rows
            return dataset
        holds_json = "arrow.json" in str(dataset.data.schema)  # as text, which only `datasets` decodes
        return dataset.with_format(None) if holds_json else _DatasetRows(name, dataset)
    if _is_a(dataset, "pandas", "DataFrame"):
        records = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
        return [{column: without_nulls(_plain(cell)) for column, cell in row.items()} for row in records]
    if isinstance(dataset, Mapping):
        fix = "pass one split of it, or for a dict of columns, `datasets.Dataset.from_dict` of it"
        raise UserError(f"{name} is a {type(dataset).__name__} of {', '.join(map(str, dataset))}; {fix}")
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{name} is a {type(dataset).__name__}, whose rows cannot be counted and shuffled; pass a "
            "`datasets.Dataset`, a DataFrame or a list of dicts, such as `list(stream.take(10_000))`"
        )
    return dataset


def _is_a(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without importing a library that the user has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain(value: Any, depth: int = 0) -> Any:
    """Copy a value, with lists for its tuples and arrays, and Python's numbers for numpy's."""
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _plain(item, depth + 1) for name, item in value.items()}
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _identity(value: Any) -> str:
    """Stand for a value that JSON lacks, by text that is the same in every process."""
    if isinstance(value, Image.Image | bytes):
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    text = str(sorted(map(str, value)) if isinstance(value, set | frozenset) else value)
    return type(value).__name__ if " at 0x" in text else text
