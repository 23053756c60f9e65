"""Extracts reference answers as text. Scorer processes import this module, so it uses only the standard library."""

import json
import re
from typing import Any

_FINAL_ANSWER = re.compile(r"####\s*(-?[\d.,/]+)\s*\Z")


def answer_text(value: Any) -> str | None:
    """Return a ground-truth value as text, or None if it is empty.

    A number keeps its spelling, a list or a mapping becomes JSON, and a GSM8K solution gives what follows its `####`.
    """
    if value is None or value != value or value in ([], {}):
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)
    if "####" in text and (final := _FINAL_ANSWER.search(text)):
        return final[1]
    return text if text.strip() else None


def braced(latex: str) -> str | None:
    """Return the contents of the `{...}` group that `latex` starts with, or None if there is no such closed group."""
    depth = 0
    for token in re.finditer(r"\\.|[{}]", latex if latex.startswith("{") else ""):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return latex[1 : token.start()]
    return None
