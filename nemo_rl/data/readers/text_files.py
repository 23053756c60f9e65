"""Reads a file of plain text as rows with one column, `text`."""

import io
import re
from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import IO

from nemo_rl.data.readers.rows import MemoryRows, fold
from nemo_rl.data.readers.text import not_utf8, peek

SUFFIXES = (".txt", ".text", ".md")
_SEPARATORS = {"document": "((?!))", "paragraph": r"(\n(?:[^\S\n]*\n)+|\n\Z)", "line": r"(\n)"}
_DELIMITER, _MARKDOWN_RULE = re.compile(r"[\t,;|]"), re.compile(r"[ |:]*---[ |:-]*")


class TextRows(MemoryRows):
    """The whole file as one row, or each of its paragraphs or lines, as `sample_by` says. Blank ones are left out."""

    def __init__(self, file: IO[bytes], name: str, sample_by: str) -> None:
        with io.TextIOWrapper(file, "utf-8") as reader:
            try:
                parts = re.split(_SEPARATORS[sample_by], reader.read())
            except UnicodeDecodeError:
                raise not_utf8(file, name) from None
        lines = list(accumulate((part.count("\n") for part in parts), initial=1))
        found = {line: text for line, text in zip(lines[::2], parts[::2], strict=True) if text.strip()}
        super().__init__(name, [{"text": text} for text in found.values()])
        self._lines = list(found)

    def source(self, index: int) -> str:
        return f"{self._name}:{self._lines[index]}"


def holds_table(file: IO[bytes], headers: Collection[str]) -> bool:
    """Whether a `.txt` file is JSON, or has a header with names from `headers`, as one that Excel saved does."""
    start = peek(file, 1 << 16).decode(errors="replace").lstrip()
    if re.match(r'(\[\s*)?\{\s*"', start):
        return True
    lines = [*filter(str.strip, start.splitlines()[:50]), ""]
    for number, (line, below) in enumerate(pairwise(lines)):
        cells = _DELIMITER.split(line)
        known = sum(fold(cell.strip(' "')) in headers for cell in cells)
        if not known or _MARKDOWN_RULE.fullmatch(below):
            continue
        if len(cells) == 1:  # a title such as "Problem" is no header, since SFT could not use that one column
            is_header = not number and (fold(line) == "text" or below.lstrip('"').startswith(("[", "{")))
        elif number:
            is_header = known > 1 and ("\t" in line or '"' in below or len(_DELIMITER.split(below)) >= len(cells))
        else:
            is_header = known > 1 or ", " not in line
        if is_header:
            return True
    return False
