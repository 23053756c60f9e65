"""Keys and values of a recipe while it is still plain mappings and lists."""

import json
import re
from collections.abc import Callable
from typing import Any

type Key = tuple[str | int, ...]
"""A path from the root. An integer is a position in a list."""


KEY_START = r"(?<![\w/.=-])"
"""Where a key can begin in a message. A path that only looks like one does not match."""


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def lookup(tree: Any, key: str, default: Any = None) -> Any:
    for name in key.split("."):
        if not isinstance(tree, dict) or name not in tree:
            return default
        tree = tree[name]
    return tree


def map_text(function: Callable[[str], Any], node: Any) -> Any:
    """A copy with `function` applied to each value that is text."""
    if isinstance(node, dict):
        return {name: map_text(function, value) for name, value in node.items()}
    if isinstance(node, list):
        return [map_text(function, item) for item in node]
    return function(node) if isinstance(node, str) else node


def show(value: Any) -> str:
    """A value as it is written in an override, cut short for a message."""
    is_word = isinstance(value, str) and value.isprintable() and value[:1].isalpha() and " " not in value
    text = value if is_word else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= 80 else text[:77] + "..."


def in_keys_of(section: str, message: str, names: str = r"\w") -> str:
    """Code that knows only of a policy names its keys. This names those of another model, of all that match `names`."""
    return re.sub(rf"{KEY_START}policy(?=\.({names}))", lambda _: section, message)
