"""Resolves the `${...}` interpolations of a recipe with OmegaConf."""

import operator
import re
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from nemo_rl.config.files import merge
from nemo_rl.config.tree import Key, dotted, map_text, show

_RESOLVERS = {"mul": operator.mul, "add": operator.add, "div": operator.truediv, "max": max}
_FAILED = object()


def resolve(tree: dict[str, Any], defaults: dict[str, Any], problems: dict[str, str]) -> dict[str, Any]:
    """Return `tree` with its interpolations resolved. A key that fails is left out and recorded in `problems`."""
    for name, function in _RESOLVERS.items():
        OmegaConf.register_resolver(name, _on_numbers(name, function), replace=True)
    # Defaults come in only where the recipe alone fails: a section copied by `${data.train}` must not gain keys.
    alone = cache(lambda: OmegaConf.create(tree))
    completed = cache(lambda: OmegaConf.create(merge(defaults, tree)))

    def visit(node: Any, key: Key) -> Any:
        if isinstance(node, dict):
            children = {name: visit(value, (*key, name)) for name, value in node.items()}
            return {name: value for name, value in children.items() if value is not _FAILED}
        if isinstance(node, list):
            items = [visit(item, (*key, index)) for index, item in enumerate(node)]
            return _FAILED if any(item is _FAILED for item in items) else items
        if node == "???":
            problems[dotted(key)] = f"{dotted(key)} is left open (`???`); give it a value"
            return _FAILED
        if not isinstance(node, str) or "${" not in node:
            return node
        try:
            try:
                return _select(alone(), key)
            except InterpolationKeyError:
                return _select(completed(), key)
        except (OmegaConfBaseException, RecursionError) as error:
            problems[dotted(key)] = f"{dotted(key)}={show(node)} cannot be resolved: {str(error).splitlines()[0]}"
            return _FAILED

    return visit(tree, ())


def escape(tree: dict[str, Any]) -> dict[str, Any]:
    """Escape each `${` in a resolved recipe, so that resolving it again gives the same values."""
    return map_text(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), tree)


def _select(config: DictConfig, key: Key) -> Any:
    value = reduce(operator.getitem, key, config)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _on_numbers(name: str, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def resolver(*values: Any) -> Any:
        if len(values) < 2 or any(type(value) not in (int, float) for value in values):
            raise ValueError(f"{name} takes two or more numbers, not {', '.join(map(show, values))}")
        return reduce(function, values)

    return resolver
