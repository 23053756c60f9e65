"""Reads JSON Lines, JSON arrays, and objects that follow one another over any number of lines.

The standard library's decoder does all the parsing. Rows stay on disk as the text that was written and are parsed on
access, so memory stays bounded and no row takes on another's columns or types, as it would in Arrow.
"""

import io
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
                rows = JsonRows.store(name, _objects(stream, name))
            except UnicodeDecodeError as error:
                raise text.not_utf8(file, name) from error
    return _unwrapped(rows, name) if len(rows) == 1 else rows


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


def _objects(stream: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the text of each object at the top level or in a top-level array.

    The file is read in chunks. `raw_decode` finds where an object ends, and is tried again with more text if the chunk
    ended first.
    """
    buffer, position, line, array_line = "", 0, 1, 0
    scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode
    while True:
        gap = _BETWEEN_ROWS.match(buffer, position)
        assert gap
        line, position = line + gap[0].count("\n"), gap.end()
        if position == len(buffer):
            buffer, position = stream.read(text.CHUNK), 0
            if not buffer:
                break
        elif buffer[position] == ("]" if array_line else "["):
            array_line, position = 0 if array_line else line, position + 1
        elif buffer[position] != "{":
            found = buffer[position : position + 80].partition("\n")[0]
            raise UserError(f"{name}:{line}: a row must be a JSON object, in braces, but this is {show(found)}")
        else:
            try:
                end = scan(buffer, position)[1]
            except RecursionError as error:
                raise UserError(f"{name}:{line}: {TOO_DEEP}") from error
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16:  # It may go on.
                    if len(buffer) - position > MAX_ROW_BYTES:
                        raise UserError(f"{name}:{line}: {TOO_LARGE}") from error
                    if more := stream.read(max(text.CHUNK, len(buffer) - position)):
                        buffer, position = buffer[position:] + more, 0
                        continue
                at = line + buffer.count("\n", position, error.pos)
                raise UserError(
                    f"{name}:{line}: the row that starts here is not valid JSON ({_cause(error)} on line {at})"
                ) from error
            yield line, buffer[position:end]
            line, position = line + buffer.count("\n", position, end), end
    if array_line:
        raise UserError(f"{name}:{array_line}: the array that starts here is never closed; is the file cut short?")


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
