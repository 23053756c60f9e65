"""Helpers for a recipe in its plain form of nested mappings and lists, before it is validated."""

import json
from collections.abc import Callable
from typing import Any

type Key = tuple[str | int, ...]
"""A path from the root. An integer is a position in a list."""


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
