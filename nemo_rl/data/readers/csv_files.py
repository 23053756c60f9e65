"""Tables as spreadsheets save them. Every cell stays the text that was typed."""

import csv
import io
import itertools
import json
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO

from nemo_rl.data.readers import text
from nemo_rl.data.readers.json_files import JsonRows
from nemo_rl.data.readers.rows import MAX_ROW_BYTES, TOO_LARGE, Rows, fold
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = ",\t;|"
LINES_FOR_HEADER = 50


class _BadQuotes(UserError):
    pass


@dataclass(frozen=True)
class _Shape:
    delimiter: str
    header_line: int
    padded: bool
    """Whether a space follows each delimiter."""
    quoted: bool = True


def read_csv(file: IO[bytes], name: str, headers: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    begin = file.tell()
    with io.TextIOWrapper(file, "utf-8") as stream:

        def lines() -> Iterator[str]:
            stream.seek(begin)
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""), 1):
                if len(line) > MAX_ROW_BYTES:
                    raise UserError(f"{name}:{number}: {TOO_LARGE}")
                yield line.lstrip("\ufeff\x1a")

        try:
            shape = _find_header(list(itertools.islice(lines(), LINES_FOR_HEADER)), headers)
            try:
                return JsonRows.store(name, _rows(lines(), name, shape))
            except _BadQuotes as error:
                if shape.delimiter != "\t":
                    raise
                # Many programs write tab-separated files with no quoting at all.
                logger.warning(f"{str(error).partition(': ')[0]} is not quoted as CSV is, so quotes are read as text")
                return JsonRows.store(name, _rows(lines(), name, replace(shape, quoted=False)))
        except UnicodeDecodeError as error:
            raise text.not_utf8(file, name) from error


def _find_header(lines: list[str], headers: Collection[str]) -> _Shape:
    """The first line with the most known column names; failing those, the first of the commonest width."""
    best, shape = (0, 0), _Shape(",", 1, False)
    for delimiter in DELIMITERS:
        rows = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        frequency = Counter(widths)
        for index, row in enumerate(rows):
            known = len({fold(cell) for cell in row if len(cell) < 100}.intersection(headers))
            score = (known, widths[index] if known else frequency[widths[index]] * (widths[index] > 1))
            if score > best:
                best, shape = score, _Shape(delimiter, index + 1, delimiter + " " in lines[index])
    return shape


def _rows(lines: Iterator[str], name: str, shape: _Shape) -> Iterator[tuple[int, str]]:
    """Each row's first line, and the row as JSON."""
    reader = csv.reader(
        itertools.islice(lines, shape.header_line - 1, None),
        delimiter=shape.delimiter,
        skipinitialspace=shape.padded,
        quoting=csv.QUOTE_MINIMAL if shape.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = shape.header_line
    try:
        header = [cell.strip() for cell in next(reader, [])]
        if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
            raise UserError(f"{name}:{line}: two columns are called `{repeated[0]}`; rename one")
        width = max((index + 1 for index, column in enumerate(header) if column), default=0)
        line = shape.header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{name}:{line}: the row has {len(cells)} cells, but the header on line {shape.header_line} names "
                    f"{width}; put a cell that holds {shape.delimiter!r} in double quotes"
                )
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != header:  # Files that were joined repeat their header.
                row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
                yield line, json.dumps(row, ensure_ascii=False)
            line = shape.header_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{name}:{line}: {TOO_LARGE}") from error
        raise _BadQuotes(
            f"{name}:{line}: a quoted cell is not closed properly ({error}); write a quote inside a cell twice"
        ) from error
