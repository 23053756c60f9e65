"""Splits an override into the values of a sweep, in the grammar of Hydra's multirun."""

import math
import re
from decimal import Decimal

from nemo_rl.config.tree import show
from nemo_rl.errors import UserError

MAX_RUNS = 1000

# An escaped character, quoted text or one character. A quote only counts where a value starts, so `it's` is plain.
_TOKEN = re.compile(r"""\\.|(?:^|(?<=[,:(\[{]))\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)
_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag)\((.*)\)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][-+]?\d{1,2})?")


def alternatives(override: str) -> list[str]:
    """Return an override for each value in `key=a,b`, `key=choice(a,b)` or `key=range(start,stop,step)`.

    Commas inside brackets or quotes, or after a backslash, are part of one value.
    """
    key, equals, text = override.partition("=")
    if not equals or key.startswith("~"):
        return [override]
    values = _split(text)
    if len(values) == 1 and (call := _FUNCTION.fullmatch(values[0])):
        if call[1] not in ("choice", "range"):
            raise UserError(f"{key}={show(text)}: {call[1]}() is not built; list the values, or quote plain text")
        values = _split(call[2]) if call[1] == "choice" else _range(key, _split(call[2]))
    elif len(values) == 1:
        return [override]
    if "" in values:
        raise UserError(f"{key}={show(text)} has an empty value; write a,b with no spaces, and '' for empty text")
    return [f"{key}={value}" for value in values]


def _split(text: str) -> list[str]:
    values: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (depth > 0 and token in (")", "]", "}"))
        if token == "," and not depth:
            values.append([])
        else:
            values[-1].append(token)
    return ["".join(tokens).strip() for tokens in values]


def _range(key: str, arguments: list[str]) -> list[str]:
    if len(arguments) > 3 or not all(map(_NUMBER.fullmatch, arguments)):
        raise UserError(f"{key}: write range(stop), range(start,stop) or range(start,stop,step), with numbers")
    start, stop, step = map(Decimal, [*["0"] * (len(arguments) == 1), *arguments, "1"][:3])
    if not 0 < (count := math.ceil((stop - start) / step) if step else 0) <= MAX_RUNS:
        raise UserError(f"{key}=range({','.join(arguments)}) must have 1 to {MAX_RUNS:,} values; it ends before `stop`")
    return [f"{start + index * step:f}" for index in range(count)]
