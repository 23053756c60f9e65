"""Tables as spreadsheets save them. Every cell stays the text that was typed."""

import csv
import io
import itertools
import json
import logging
import re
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
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class CsvRows(JsonRows):
    """Rows whose every value is text."""


class _BadQuotes(UserError):
    line = 0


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
            top = list(itertools.islice(lines(), LINES_FOR_HEADER))
            shape = _find_header(top, headers)
            if any(line.strip() for line in top[: shape.header_line - 1]):
                skipped = "line 1 is" if shape.header_line == 2 else f"lines 1 to {shape.header_line - 1} are"
                logger.warning(f"{name}: line {shape.header_line} is taken as the header, so {skipped} skipped")
            # Many programs write tab-separated files with no quoting at all.
            if not (line := shape.delimiter == "\t" and _unquoted_line(lines(), shape)):
                try:
                    return CsvRows.store(name, _rows(lines(), name, shape))
                except _BadQuotes as error:
                    if shape.delimiter != "\t":
                        raise
                    line = error.line
            logger.warning(f"{name}:{line} is not quoted as CSV is, so quotes are read as text")
            return CsvRows.store(name, _rows(lines(), name, replace(shape, quoted=False)))
        except UnicodeDecodeError as error:
            raise text.not_utf8(file, name) from error


def _find_header(lines: list[str], headers: Collection[str]) -> _Shape:
    """The delimiter is the one whose header has known names, and the most lines of its width."""
    best, shape = (0, 0, 0), _Shape(",", 1, False)
    for delimiter in DELIMITERS if lines else ():
        rows = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        widths = [max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0) for row in rows]
        known = [len({fold(cell) for cell in row if len(cell) < 100}.intersection(headers)) for row in rows]
        index = _header_index(widths, known)
        several = widths[index] > 1
        score = (bool(known[index]) * (1 + several), widths.count(widths[index]) * several, known[index])
        if score > best:
            best, shape = score, _Shape(delimiter, index + 1, delimiter + " " in lines[index])
    return shape


def _header_index(widths: list[int], known: list[int]) -> int:
    """The first line of full width, given each line's cells and how many of them are known column names."""
    frequency = Counter(widths)
    likeliest = max(range(len(widths)), key=lambda i: (known[i], bool(known[i]) or widths[i] > 1, frequency[widths[i]]))
    first, *later = [index for index in range(likeliest + 1) if widths[index] >= widths[likeliest]]
    # A title may hold the delimiter. It has no known names, and the header comes next or after a blank line.
    below_title = later and not known[first] and (len(later) == 1 or not widths[likeliest - 1])
    return likeliest if below_title and known[likeliest] >= min(2, max(widths)) else first


def _unquoted_line(lines: Iterator[str], shape: _Shape) -> int | None:
    """The first line of a tab-separated file with quotes that no CSV writer would put, unless a row needs quoting."""
    header = next(itertools.islice(lines, shape.header_line - 1, None), "")
    if any(cell.startswith('"') for cell in header.split("\t")):
        return None
    lines, copy = itertools.tee(lines)
    reader, tabs, done, found = csv.reader(lines, delimiter="\t"), header.count("\t"), 0, None
    try:
        for _ in reader:
            first, *more = itertools.islice(copy, reader.line_num - done)
            if '"' in first:
                # Lines that a quote joins are rows of their own if each looks like one.
                rows = all(line.count("\t") == tabs and line[0] != "\t" for line in [first, *more] if line.strip())
                if not rows if more else first.rstrip().count("\t") > tabs:
                    return None
                if not found and not all(map(_as_written_by_csv, first.rstrip("\n").split("\t"))):
                    found = shape.header_line + done + 1
            done = reader.line_num
    except csv.Error:
        return None
    return found


def _as_written_by_csv(cell: str) -> bool:
    """A writer quotes a cell that holds a quote, and Excel also one that holds a comma."""
    quoted = _QUOTED.fullmatch(cell)
    return '"' not in cell or bool(quoted and (not quoted[1] or '"' in quoted[1] or "," in quoted[1]))


def _rows(lines: Iterator[str], name: str, shape: _Shape) -> Iterator[tuple[int, str]]:
    """Each row's first line, and the row as JSON."""
    reader = csv.reader(
        itertools.islice(lines, shape.header_line - 1, None),
        delimiter=shape.delimiter,
        skipinitialspace=shape.padded,
        quoting=csv.QUOTE_MINIMAL if shape.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line, headers = shape.header_line, []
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
            if stripped == header and any(stripped):  # Files that were joined repeat their header.
                headers.append(str(line))
            elif any(stripped):
                row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
                yield line, json.dumps(row, ensure_ascii=False)
            line = shape.header_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{name}:{line}: {TOO_LARGE}") from error
        problem = _BadQuotes(
            f"{name}:{line}: a quoted cell is not closed properly ({error}); write a quote inside a cell twice"
        )
        problem.line = line
        raise problem from error
    if headers:
        more = f" and {len(headers) - 10:,} more" * (len(headers) > 10)
        logger.warning(f"{name}: lines that repeat the header are skipped: {', '.join(headers[:10])}{more}")
