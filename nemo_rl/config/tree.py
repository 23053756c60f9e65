"""Helpers for a recipe in its plain form of nested mappings and lists, before it is validated."""

import json
import re
from collections.abc import Callable
from typing import Any

type Key = tuple[str | int, ...]
"""A path from the root. An integer is a position in a list."""


KEY_START = r"(?<![\w/.=-])"
"""A pattern for the places where a key can begin in a message. It excludes the middle of a file's path."""


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def lookup(tree: Any, key: str, default: Any = None) -> Any:
    """Return the value at a dotted key, or `default` if there is none."""
    for name in key.split("."):
        if not isinstance(tree, dict) or name not in tree:
            return default
        tree = tree[name]
    return tree


def map_text(function: Callable[[str], Any], node: Any) -> Any:
    """Return a copy of `node` with `function` applied to every string in it."""
    if isinstance(node, dict):
        return {name: map_text(function, value) for name, value in node.items()}
    if isinstance(node, list):
        return [map_text(function, item) for item in node]
    return function(node) if isinstance(node, str) else node


def show(value: Any) -> str:
    """Format a value as an override would spell it, shortened for a message."""
    is_word = isinstance(value, str) and value.isprintable() and value[:1].isalpha() and " " not in value
    text = value if is_word else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= 80 else text[:77] + "..."


def in_keys_of(section: str, message: str, names: str = r"\w") -> str:
    """Rewrite `policy.<name>` in a message as `<section>.<name>`, for each name that matches `names`.

    The model loader and the trainer name the policy's keys, even when they work on a teacher, a value or a reward
    model.
    """
    return re.sub(rf"{KEY_START}policy(?=\.({names}))", lambda _: section, message)
