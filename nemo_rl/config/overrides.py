"""Applies command-line overrides in Hydra's grammar. Hydra itself cannot be installed beside OmegaConf 2.4."""

import re
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_visitor import GrammarVisitor

from nemo_rl.config.files import merge, renamed, renamed_key
from nemo_rl.config.tree import lookup, show
from nemo_rl.errors import UserError

_OVERRIDE = re.compile(r"(\+\+|\+|~)?(\w[\w-]*(?:\.[\w-]+|\[-?\d+\])*)(?:=(.*))?", re.DOTALL)
_ABSENT = object()


def apply(tree: dict[str, Any], override: str, defaults: dict[str, Any]) -> None:
    """Apply one override to `tree`, in place. Unlike in Hydra, `a.b=1` may set a key that the files lack."""
    match = _OVERRIDE.fullmatch(override)
    if not match or (match[3] is None and match[1] != "~"):
        raise UserError(f"`{override}` is not an override; write key=value with no spaces, or ~key to remove one")
    sign, key, text = match[1], renamed_key(match[2]), match[3]
    value = _ABSENT if text is None else renamed(_value(key, text), key)
    holder, slot = _locate(tree, key, create=sign != "~")
    old = holder[slot] if isinstance(holder, list) else holder.get(slot, _ABSENT)
    if sign == "~":
        if old is _ABSENT and lookup(defaults, key, _ABSENT) is _ABSENT:
            raise UserError(f"{override}: the recipe has no {key} to remove")
        if old is not _ABSENT:
            if value is not _ABSENT and value != old:
                raise UserError(f"{override}: {key} is {show(old)}; write ~{key} to remove it whatever its value")
            del holder[slot]
    elif sign == "+" and old is not _ABSENT and old is not None and not isinstance(value, dict | list):
        raise UserError(f"{override}: the recipe already has {key}={show(old)}; write {key}={text} to change it")
    else:
        holder[slot] = merge(old, value)


def quoted(value: object) -> str:
    """Spell a path, or other text, as an override's value that stands for just that text."""
    return "'" + str(value).replace("'", "\\'").replace("${", "\\${") + "'"


def _locate(tree: dict[str, Any], key: str, create: bool) -> tuple[Any, Any]:
    """Return the mapping or list that holds `key`, and the key's name or index in it."""
    names = re.findall(r"[\w-]+", key)
    holder: Any = tree
    slot: Any = names[0]
    for depth, name in enumerate(names[1:], 1):
        child = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if child is None:
            child = {}
            if create:
                holder[slot] = child
        parent = ".".join(names[:depth])
        if isinstance(child, dict):
            holder, slot = child, name
        elif not isinstance(child, list):
            raise UserError(f"{key}: {parent} is {show(child)}, which has no keys; set {parent} as a whole")
        elif re.fullmatch(r"-?\d{1,9}", name) and -len(child) <= int(name) < len(child):
            holder, slot = child, int(name)
        else:
            raise UserError(f"{key}: {parent} is a list of {len(child)}; name an item by position, as in {parent}.0")
    return holder, slot


class _Unresolved(GrammarVisitor):
    """Parses a value with OmegaConf's grammar for resolver arguments, which is Hydra's, keeping `${...}` as text."""

    def visitInterpolation(self, ctx: Any) -> str:
        return ctx.getText()

    def visitQuotedValue(self, ctx: Any) -> str:
        quote, body = ctx.getText()[0], ctx.getText()[1:-1]
        return re.sub(rf"(\\+)({quote}|\Z)", lambda match: "\\" * (len(match[1]) // 2) + match[2], body)


def _value(key: str, text: str) -> Any:
    try:
        return _Unresolved(None, None, None).visit(grammar_parser.parse(text.strip(), "singleElement", "VALUE_MODE"))
    except (GrammarParseError, RecursionError, ValueError):
        if text.lstrip().startswith(("[", "{", "'", '"')) or "${" in text:
            raise UserError(
                f"{key}={show(text)} is malformed; write [a,b], {{a:1}} or ${{other.key}}, and quote plain text"
            ) from None
        return text  # such as a path with `=` or an accent, for which Hydra demands quotes
