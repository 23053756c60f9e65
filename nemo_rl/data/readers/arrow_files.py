"""Reads Parquet files, and the Arrow files that `datasets` saves."""

import bisect
import itertools
import mmap
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl.data.readers import text
from nemo_rl.data.readers.rows import BadRow, Row, Rows
from nemo_rl.errors import UserError

READ_AHEAD_BYTES = 2**18


class ArrowRows(Rows):
    """The rows of memory-mapped Arrow record batches, converted to Python values on access."""

    def __init__(self, name: str, batches: Iterable[Any]) -> None:
        self._name, self._batches = name, [batch for batch in batches if batch.num_rows]
        self._starts = [0, *itertools.accumulate(batch.num_rows for batch in self._batches)]
        self._ahead: list[Row] = []
        self._next = -1

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        if index != self._next or not self._ahead:
            try:  # Rows that are read in order convert several times faster together.
                self._ahead = _to_python(self._slice(index, ahead=index == self._next))[::-1]
            except (pa.ArrowException, ValueError, KeyError) as error:
                raise BadRow(f"this row or one soon after cannot be read ({error})") from error
        self._next = index + 1
        return self._ahead.pop()

    def _slice(self, index: int, *, ahead: bool) -> Any:
        """Return the row at `index` in Arrow's form, and with `ahead` some of those after it."""
        number = bisect.bisect_right(self._starts, index) - 1
        batch = self._batches[number]
        return batch.slice(index - self._starts[number], rows_to_read(batch) if ahead else 1)


def rows_to_read(table: Any) -> int:
    """Return how many rows of a table or a record batch to convert at a time, when they are read in order."""
    return 1 + min(255, READ_AHEAD_BYTES * table.num_rows // max(table.nbytes, 1))


def read_arrow(file: IO[bytes], name: str) -> Rows:
    """Open a Parquet file, or an Arrow file in the IPC file or stream format."""
    start = text.peek(file, 6)
    try:
        with file:
            if start.startswith(b"PAR1"):
                return ArrowRows(name, _unpacked(pq.ParquetFile(file)))
            reader = pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream
            return ArrowRows(name, reader(_mapped(file)).read_all().to_batches())
    except pa.ArrowException as error:
        raise UserError(f"{name} cannot be read; is it cut short? ({error})") from error


def _unpacked(parquet: Any) -> list[Any]:
    """Copy Parquet to a temporary Arrow file. Otherwise a shuffled run would decode a row group for each row."""
    with text.temporary() as copy:
        with pa.ipc.new_stream(copy, parquet.schema_arrow) as writer:
            for batch in parquet.iter_batches(256):
                writer.write_batch(batch)
        copy.flush()
        return list(pa.ipc.open_stream(_mapped(copy)))


def _mapped(file: IO[bytes]) -> Any:
    file.flush()
    return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _to_python(batch: Any) -> list[Row]:
    columns = []
    for column in batch.columns:
        if pa.types.is_float32(column.type):  # Widened directly, 0.1 would become 0.10000000149.
            column = column.cast(pa.string()).cast(pa.float64())
        values = column.to_pylist(maps_as_pydicts="strict")
        columns.append(without_nulls(values) if pa.types.is_nested(column.type) else values)
    return [dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)]


def without_nulls(value: Any) -> Any:
    """Remove null fields. Arrow gives each row the keys of all others, which would end up in tool schemas."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
