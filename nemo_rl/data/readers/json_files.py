"""Reads JSON Lines, JSON arrays, and objects that follow one another over any number of lines.

The standard library's decoder does all the parsing. Rows stay on disk as the text that was written and are parsed on
access, so memory stays bounded and no row takes on another's columns or types, as it would in Arrow.
"""

import contextlib
import io
import itertools
import json
import os
import re
import weakref
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any, Self

from nemo_rl.data.readers import text
from nemo_rl.data.readers.rows import (
    MAX_NESTING,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    MemoryRows,
    Row,
    Rows,
    show,
)
from nemo_rl.errors import UserError

WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "samples", "train")
_ROWS_ON_ONE_LINE = re.compile(rb'\}[ \t\r]*\{\s*"')  # As when files with no last line feed are joined.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


class _TooLarge(UserError):
    """An object is past the limit on a row's size."""


class TypedFloat(float):
    """A number that remembers its spelling, so that the answer 2.50 does not become 2.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)  # Other processes get a plain number.


def _unique(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated = next(key for key, value in pairs if row.pop(key, pairs) is pairs)
        raise BadRow(f"the key {show(repeated)} appears twice in one object; remove one")
    return row


_DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_unique, strict=False)


def parse(content: str) -> Any:
    """Parse one JSON value. Raise `BadRow` if it is invalid, repeats a key or is nested too deeply."""
    try:
        value = _DECODER.decode(content)
    except json.JSONDecodeError as error:
        raise BadRow(f"this is not valid JSON ({_cause(error)} at character {error.pos + 1})") from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error
    except ValueError as error:
        raise BadRow("a number has too many digits; put it in quotes") from error
    if len(content) > 2 * MAX_NESTING and content.count("{") + content.count("[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
            if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
                return value
        raise BadRow(TOO_DEEP)
    return value


class JsonRows(Rows):
    """Rows stored as JSON text in a file.

    Row i is the bytes from `starts[i]` to `starts[i + 1]`, and began on line `lines[i]` of the user's file.
    """

    def __init__(self, name: str, file: IO[bytes], starts: array, lines: array) -> None:
        self._name, self._descriptor, self._starts, self._lines = name, file.fileno(), starts, lines
        self._modified = os.fstat(self._descriptor).st_mtime_ns
        weakref.finalize(self, file.close)

    @classmethod
    def store(cls, name: str, rows: Iterable[tuple[int, str]]) -> Self:
        """Write (line number, JSON text) pairs to a temporary file, and index them."""
        file, starts, lines = text.temporary(), array("q", [0]), array("I")
        for line, content in rows:
            size = file.write(content.encode())
            if size > MAX_ROW_BYTES:
                raise UserError(f"{name}:{line}: {TOO_LARGE}")
            starts.append(starts[-1] + size)
            lines.append(line)
        file.flush()
        return cls(name, file, starts, lines)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        start = self._starts[index]
        content = os.pread(self._descriptor, self._starts[index + 1] - start, start)
        try:
            if isinstance(row := parse(content.decode()), dict):
                return row
        except (BadRow, UnicodeDecodeError) as error:
            if os.fstat(self._descriptor).st_mtime_ns == self._modified:
                raise BadRow(str(error) if isinstance(error, BadRow) else text.NOT_UTF8) from error
        raise BadRow("the file has been overwritten since the run began; run again")

    def source(self, index: int) -> str:
        return f"{self._name}:{self._lines[index]}"


def read_json(file: IO[bytes], name: str) -> Rows:
    """Index a JSON Lines file in place, or copy the objects of any other JSON file to a temporary one."""
    begin = file.tell()
    if index := _index_lines(file):
        rows = JsonRows(name, file, *index)
    else:
        file.seek(begin)
        with io.TextIOWrapper(file, "utf-8") as stream:
            try:
                rows = _copied(stream, name)
            except UnicodeDecodeError as error:
                raise text.not_utf8(file, name) from error
    return _unwrapped(rows, name) if isinstance(rows, JsonRows) and len(rows) == 1 else rows


def _copied(stream: io.TextIOWrapper, name: str) -> Rows:
    """Copy a file's objects to a temporary one. If the first is too large to be a row, it may be a whole table."""
    begin, objects = stream.tell(), _objects(scanner := _Scanner(stream, name))
    first, fits = [], False
    with contextlib.suppress(_TooLarge):
        first = list(itertools.islice(objects, 1))
        fits = all(len(content.encode()) <= MAX_ROW_BYTES for _, content in first)
    if fits:
        return JsonRows.store(name, itertools.chain(first, objects))
    stream.seek(begin)
    if (table := _large_table(_Scanner(stream, name))) is None:
        raise UserError(f"{name}:{first[0][0] if first else scanner.line}: {TOO_LARGE}")
    return table


def _index_lines(file: IO[bytes]) -> tuple[array, array] | None:
    """Return the byte offset and line number of each row of a JSON Lines file, without parsing any.

    Return None unless every line is empty or looks like one object within the size limit. Such a file goes through
    `_objects` instead, which also reports what is wrong with it.
    """
    starts, lines, offset = array("q"), array("I"), file.tell()
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 2), b""), 1):
        if row := line.rstrip(b"\r\n"):
            if row[:1] + row[-1:] != b"{}" or len(row) > MAX_ROW_BYTES or _ROWS_ON_ONE_LINE.search(row):
                return None
            starts.append(offset)
            lines.append(number)
        offset += len(line)
    starts.append(offset)
    return starts, lines


class _Scanner:
    """Walks through JSON text that is read in chunks, and counts its lines."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._buffer, self._position = stream, "", 0
        self._scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode
        self.name, self.line = name, 1

    def peek(self, size: int = 1) -> str:
        """Skip spaces and commas, and return up to `size` of the next characters. At the end, there are none."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            assert gap
            self.line, self._position = self.line + gap[0].count("\n"), gap.end()
            if self._position + size <= len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + size]

    def take(self, sign: str) -> bool:
        """Pass over the next character if it is `sign`, and return whether it was."""
        if found := self.peek() == sign:
            self._position += 1
        return found

    def value(self) -> tuple[int, str]:
        """Pass over the next value, and return its line and its text.

        `raw_decode` finds where it ends, and is tried again with more text if the chunk ended first.
        """
        self.peek()
        while True:
            buffer, start, line = self._buffer, self._position, self.line
            try:
                end = self._scan(buffer, start)[1]
            except RecursionError as error:
                raise UserError(f"{self.name}:{line}: {TOO_DEEP}") from error
            except json.JSONDecodeError as error:
                if (error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16) and self._read_more():
                    continue
                at = line + buffer.count("\n", start, error.pos)
                raise UserError(
                    f"{self.name}:{line}: the row that starts here is not valid JSON ({_cause(error)} on line {at})"
                ) from error
            if end > len(buffer) - 3 and buffer[end - 1].isdigit() and self._read_more():  # A number may go on.
                continue
            self.line, self._position = line + buffer.count("\n", start, end), end
            return line, buffer[start:end]

    def members(self) -> Iterator[str]:
        """Yield the keys of the next value, which is an object. The caller passes over the value of each."""
        self.take("{")
        while not self.take("}"):
            if self.peek() != '"' or not ((key := self.value()[1]) and self.take(":")):
                raise UserError(f"{self.name}:{self.line}: this is not valid JSON (expecting a key and a colon)")
            yield json.loads(key, strict=False)

    def _read_more(self) -> bool:
        if (held := len(self._buffer) - self._position) > MAX_ROW_BYTES:
            raise _TooLarge(f"{self.name}:{self.line}: {TOO_LARGE}")
        if more := self._stream.read(min(max(text.CHUNK, held), MAX_ROW_BYTES + 1 - held)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _objects(scanner: _Scanner, *, one_array: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the line and the text of each object at the top level or in a top-level array, or in the next array."""
    array_line = 0
    while sign := scanner.peek():
        if sign == "{":
            yield scanner.value()
        elif scanner.take("]" if array_line else "["):
            array_line = 0 if array_line else scanner.line
            if one_array and not array_line:
                return
        else:
            found = show(scanner.peek(80).partition("\n")[0])
            raise UserError(
                f"{scanner.name}:{scanner.line}: a row must be a JSON object, in braces, but this is {found}"
            )
    if array_line:
        raise UserError(
            f"{scanner.name}:{array_line}: the array that starts here is never closed; is the file cut short?"
        )


class _Columns(Rows):
    """A table that is stored by column. Each column's rows hold that column alone."""

    def __init__(self, name: str, columns: list[JsonRows]) -> None:
        self._name, self._columns = name, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> Row:
        return {key: value for column in self._columns for key, value in column[index].items()}


def _large_table(scanner: _Scanner) -> Rows | None:
    """Read what `_unwrapped` does, from an object that is too large to be a row. Return None if it is no table."""
    tables: list[JsonRows] = []
    columns: list[JsonRows] = []
    indices, others = set(), 0

    def cells(column: str) -> Iterator[tuple[int, str]]:
        order = 0
        for index in scanner.members():
            line, cell = scanner.value()
            order = hash((order, index))
            yield line, f"{{{json.dumps(column)}:{cell}}}"
        indices.add(order)

    for key in scanner.members() if scanner.peek() == "{" else ():
        if scanner.peek() == "[":
            if tables or key.lower() not in WRAPPERS:
                return None
            tables.append(JsonRows.store(scanner.name, _objects(scanner, one_array=True)))
        elif re.match(r'\{\s*"\d+"', scanner.peek(200)):
            columns.append(JsonRows.store(scanner.name, cells(key)))
        elif (others := others + len(key) + len(scanner.value()[1])) > MAX_ROW_BYTES:
            return None
    if scanner.peek():
        return None
    return tables[0] if tables else _Columns(scanner.name, columns) if len(indices) == 1 and not others else None


def _unwrapped(rows: JsonRows, name: str) -> Rows:
    """Unpack a file whose only object is a whole table: `{"data": [...]}`, or columns as pandas writes them."""
    try:
        only = rows[0]
    except BadRow as error:
        raise UserError(f"{rows.source(0)}: {error}") from error
    lists = [key for key, value in only.items() if isinstance(value, list)]
    if len(lists) == 1 and lists[0].lower() in WRAPPERS and all(isinstance(row, dict) for row in only[lists[0]]):
        return MemoryRows(f"{name}[{lists[0]}]", only[lists[0]])
    columns = list(only.values())
    by_index = columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns)
    if by_index and all(index.isdigit() for index in columns[0]):
        return MemoryRows(name, [{key: column[index] for key, column in only.items()} for index in columns[0]])
    return rows


def _cause(error: json.JSONDecodeError) -> str:
    if error.msg == "Extra data":
        return "more follows the row on its line"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
