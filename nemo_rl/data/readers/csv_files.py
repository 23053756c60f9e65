"""Reads CSV and TSV files as spreadsheets save them. Every cell stays text, exactly as it was typed.

The `csv` module does the parsing. Its `Sniffer` is not used, because it fails on a file with one column or with a title
above the header.
"""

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
class _Dialect:
    """How a file is written: its delimiter, the line of its header, and whether quotes are CSV's or plain text."""

    delimiter: str
    header_line: int
    padded: bool
    """Whether a space follows each delimiter."""
    quoted: bool = True


def read_csv(file: IO[bytes], name: str, headers: Collection[str]) -> Rows:
    """Read a table into a temporary file of JSON rows. `headers` are column names that help to find its header."""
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
            dialect = _find_header(top, headers)
            if any(line.strip() for line in top[: dialect.header_line - 1]):
                skipped = "line 1 is" if dialect.header_line == 2 else f"lines 1 to {dialect.header_line - 1} are"
                logger.warning(f"{name}: line {dialect.header_line} is taken as the header, so {skipped} skipped")
            # Many programs write tab-separated files with no quoting at all.
            if not (line := dialect.delimiter == "\t" and _unquoted_line(lines(), dialect)):
                try:
                    return CsvRows.store(name, _rows(lines(), name, dialect))
                except _BadQuotes as error:
                    if dialect.delimiter != "\t":
                        raise
                    line = error.line
            logger.warning(f"{name}:{line} is not quoted as CSV is, so quotes are read as text")
            return CsvRows.store(name, _rows(lines(), name, replace(dialect, quoted=False)))
        except UnicodeDecodeError as error:
            raise text.not_utf8(file, name) from error


def _find_header(lines: list[str], headers: Collection[str]) -> _Dialect:
    """Choose the delimiter that gives a header with known names, and then the most lines of the header's width."""
    best, dialect = (0, 0, 0), _Dialect(",", 1, False)
    for delimiter in DELIMITERS if lines else ():
        rows = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        widths = [max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0) for row in rows]
        known = [len({fold(cell) for cell in row if len(cell) < 100}.intersection(headers)) for row in rows]
        index = _header_index(widths, known)
        several = widths[index] > 1
        score = (bool(known[index]) * (1 + several), widths.count(widths[index]) * several, known[index])
        if score > best:
            best, dialect = score, _Dialect(delimiter, index + 1, delimiter + " " in lines[index])
    return dialect


def _header_index(widths: list[int], known: list[int]) -> int:
    """Find the header, usually the first line of full width, from each line's counts of cells and known names."""
    frequency = Counter(widths)
    likeliest = max(range(len(widths)), key=lambda i: (known[i], bool(known[i]) or widths[i] > 1, frequency[widths[i]]))
    first, *later = [index for index in range(likeliest + 1) if widths[index] >= widths[likeliest]]
    # A title may hold the delimiter. It has no known names, and the header comes next or after a blank line.
    below_title = later and not known[first] and (len(later) == 1 or not widths[likeliest - 1])
    return likeliest if below_title and known[likeliest] >= min(2, max(widths)) else first


def _unquoted_line(lines: Iterator[str], dialect: _Dialect) -> int | None:
    """Return the first line of a TSV file with quotes that no CSV writer would put, which shows that they are text.

    Return None if there is no such line, or if the header or any row depends on CSV quoting.
    """
    header = next(itertools.islice(lines, dialect.header_line - 1, None), "")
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
                    found = dialect.header_line + done + 1
            done = reader.line_num
    except csv.Error:  # A quote has joined more lines than a cell can hold.
        alike = Counter(line.count("\t") == tabs for line in itertools.islice(copy, reader.line_num - done))
        return found or dialect.header_line + done + 1 if alike[True] > alike[False] else None
    return found


def _as_written_by_csv(cell: str) -> bool:
    """Whether a CSV writer could have written the cell. It quotes one with a quote, or in Excel a comma."""
    quoted = _QUOTED.fullmatch(cell)
    return '"' not in cell or bool(quoted and (not quoted[1] or '"' in quoted[1] or "," in quoted[1]))


def _rows(lines: Iterator[str], name: str, dialect: _Dialect) -> Iterator[tuple[int, str]]:
    """Yield the line on which each row starts, and the row as JSON text."""
    reader = csv.reader(
        itertools.islice(lines, dialect.header_line - 1, None),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.padded,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line, headers = dialect.header_line, []
    try:
        header = [cell.strip() for cell in next(reader, [])]
        if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
            raise UserError(f"{name}:{line}: two columns are called `{repeated[0]}`; rename one")
        width = max((index + 1 for index, column in enumerate(header) if column), default=0)
        line = dialect.header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{name}:{line}: the row has {len(cells)} cells, but the header on line {dialect.header_line} "
                    f"names {width}; put a cell that holds {dialect.delimiter!r} in double quotes"
                )
            stripped = [cell.strip() for cell in cells]
            if stripped == header and any(stripped):  # Files that were joined repeat their header.
                headers.append(str(line))
            elif any(stripped):
                row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
                yield line, json.dumps(row, ensure_ascii=False)
            line = dialect.header_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(
                f"{name}:{line}: {TOO_LARGE}, or a quote in it is never closed; write a quote inside a cell twice"
            ) from error
        problem = _BadQuotes(
            f"{name}:{line}: a quoted cell is not closed properly ({error}); write a quote inside a cell twice"
        )
        problem.line = line
        raise problem from error
    if headers:
        more = f" and {len(headers) - 10:,} more" * (len(headers) > 10)
        logger.warning(f"{name}: lines that repeat the header are skipped: {', '.join(headers[:10])}{more}")
