"""A reference answer as text. Scorer processes import this too, so it needs only the standard library."""

import json
import re
from typing import Any

_FINAL_ANSWER = re.compile(r"####\s*(-?[\d.,/]+)\s*\Z")


def answer_text(value: Any) -> str | None:
    """A number as it was typed, a structure as JSON, or what follows a closing `####`. None if there is nothing."""
    if value is None or value != value or value in ([], {}):
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)
    if "####" in text and (final := _FINAL_ANSWER.search(text)):
        return final[1]
    return text if text.strip() else None


def braced(latex: str) -> str | None:
    """What the group that `latex` begins with holds. None if it begins with no brace, or never closes it."""
    depth = 0
    for token in re.finditer(r"\\.|[{}]", latex if latex.startswith("{") else ""):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return latex[1 : token.start()]
    return None
