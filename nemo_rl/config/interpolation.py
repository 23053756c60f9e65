"""Resolves the `${...}` interpolations of a recipe with OmegaConf."""

import operator
import re
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any

from omegaconf import Container, Node, OmegaConf, grammar_parser
from omegaconf.errors import InterpolationKeyError, InterpolationResolutionError, OmegaConfBaseException

from nemo_rl.config.files import MAX_BYTES, MAX_NODES, merge
from nemo_rl.config.tree import Key, dotted, map_text, show
from nemo_rl.redaction import HIDDEN

_RESOLVERS = {"mul": operator.mul, "add": operator.add, "div": operator.truediv, "max": max}
_FAILED = object()


def resolve(tree: dict[str, Any], defaults: dict[str, Any], problems: dict[str, str]) -> dict[str, Any]:
    """Return `tree` with its interpolations resolved. A key that fails is left out and recorded in `problems`."""
    for name, function in _RESOLVERS.items():
        OmegaConf.register_resolver(name, _on_numbers(name, function), replace=True)
    OmegaConf.register_resolver("nemo_rl.once", _once, replace=True, annotation_validation="off")
    # Defaults come in only where the recipe alone fails: a section copied by `${data.train}` must not gain keys.
    alone = cache(lambda: _Expansion(tree))
    completed = cache(lambda: _Expansion(merge(defaults, tree)))
    too_large: list[Key] = []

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
        if isinstance(node, str) and HIDDEN in node:
            fix = f"override with {dotted(key)}=…, or write `${{oc.env:NAME}}` there"
            problems[dotted(key)] = f"{dotted(key)} held a secret, which was not stored with the recipe; {fix}"
            return _FAILED
        if not isinstance(node, str) or "${" not in node:
            return node
        if too_large:
            return _FAILED
        try:
            try:
                return alone().select(key)
            except InterpolationKeyError:
                return completed().select(key)
        except (OmegaConfBaseException, RecursionError) as error:
            too_large.extend([key] * isinstance(error, _TooLarge))
            problems[dotted(key)] = f"{dotted(key)}={show(node)} cannot be resolved: {str(error).splitlines()[0]}"
            return _FAILED

    return visit(tree, ())


def escape(tree: dict[str, Any], keep: Iterable[str] = ()) -> dict[str, Any]:
    """Escape each `${` in a resolved recipe, so that resolving it again gives the same values.

    The interpolations in `keep` are left to be resolved.
    """
    start = re.compile(rf"(\\*)(?:({'|'.join(map(re.escape, keep)) or '(?!)'})|\$\{{)")
    return map_text(lambda text: start.sub(lambda match: 2 * match[1] + (match[2] or "\\${"), text), tree)


class _TooLarge(InterpolationResolutionError):
    """A recipe's interpolations have passed the limit on what they may expand to."""


class _Expansion:
    """Resolves each interpolated value of a tree only once, and limits the total size of what they expand to.

    OmegaConf itself resolves a value again at each mention, which takes exponential time on a chain of `${a}${a}`. So
    each such value is replaced by a call of the resolver `_once`, which comes back to `value` here.
    """

    current: ContextVar["_Expansion"] = ContextVar("expansion")

    def __init__(self, tree: dict[str, Any]) -> None:
        self._texts: list[str] = []
        self._done: dict[int, tuple[Any, int, int]] = {}
        self._begun: set[int] = set()
        self._nodes = self._characters = 0
        self._config = OmegaConf.create(map_text(self._deferred, tree))

    def _deferred(self, text: str) -> str:
        if "${" not in text:
            return text
        self._texts.append(text)
        return f"${{nemo_rl.once:{len(self._texts) - 1}}}"

    def select(self, key: Key) -> Any:
        self.current.set(self)
        return _plain(reduce(operator.getitem, key, self._config))

    def value(self, index: int, parent: Container, node: Node) -> Any:
        """Return the value of the interpolation number `index`, which is `node`, and count its size."""
        if index in self._begun:
            raise InterpolationResolutionError("Recursive interpolation detected")
        if index not in self._done:
            self._begun.add(index)
            try:
                value = parent.resolve_parse_tree(grammar_parser.parse(self._texts[index]), node=node)
                plain = _plain(value)
            finally:
                self._begun.remove(index)
            self._done[index] = value, _count(plain), len(str(plain))
        value, nodes, characters = self._done[index]
        self._nodes, self._characters = self._nodes + nodes, self._characters + characters
        if self._nodes > MAX_NODES or self._characters > 4 * MAX_BYTES:
            limit = f"{MAX_NODES:,} values or {4 * MAX_BYTES >> 20} MiB"
            raise _TooLarge(f"the recipe's interpolations expand to over {limit} in all, which is the limit")
        return value


def _once(index: int, *, _parent_: Container, _node_: Node) -> Any:
    return _Expansion.current.get().value(index, _parent_, _node_)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _count(node: Any) -> int:
    return 1 + sum(map(_count, node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()))


def _on_numbers(name: str, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def resolver(*values: Any) -> Any:
        if len(values) < 2 or any(type(value) not in (int, float) for value in values):
            raise ValueError(f"{name} takes two or more numbers, not {', '.join(map(show, values))}")
        result = reduce(function, values)
        if isinstance(result, int) and abs(result) > sys.float_info.max:
            raise ValueError(f"the result of {name} is over {sys.float_info.max:.1e}, which is the limit")
        return result

    return resolver
