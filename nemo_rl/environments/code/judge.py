"""Turns a solution and a row's tests into programs, and checks their output. No expected value enters a sandbox."""

import ast
import functools
import inspect
import math
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.formats.tasks import Assertions, CodeTests
from nemo_rl.environments.code import harness

TOLERANCE = 1e-6
"""The relative tolerance for an expected number that has a fractional part, and the most absolute tolerance."""

_HARNESS = inspect.getsource(harness)
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")


@dataclass(frozen=True)
class ProgramTest:
    """One test, as a program to run in the sandbox, its standard input, and a check of its output."""

    program: str
    stdin: str
    accepts: Callable[[str], bool]
    """Takes the program's standard output, and returns whether the test has passed."""


def solution_of(reply: str) -> str:
    """Extract a reply's program: its last closed Python block, or else its last block with no language.

    A reply with no fences is taken whole.
    """
    blocks: dict[str, str] = {}
    opening = None
    for fence in re.finditer(r"(?m)```(?:[ \t]*([\w+#-]+))?[ \t\r]*$", reply):
        if opening is None:
            opening = fence
            continue
        language = re.sub(r"^py(thon)?3?$", "python", (opening[1] or "").lower())
        indent = reply[reply.rfind("\n", 0, opening.start()) + 1 : opening.start()]
        lines = reply[opening.end() + 1 : fence.start()].split("\n")
        blocks[language] = "\n".join(line.removeprefix(indent) if indent.isspace() else line for line in lines)
        opening = None
    return blocks.get("python") or blocks.get("") or ("" if "```" in reply else reply)


def cases(solution: str, tests: CodeTests) -> Iterator[ProgramTest]:
    """Yield a program for each test, whether that is an assertion, a function call or a run on standard input."""
    if isinstance(tests, Assertions):
        for test in tests.conditions:
            expression, expected = _split(test)
            yield _call(solution, tests.setup, expression, expected, lambda value, expected: value == expected)
    elif name := tests.function:
        # Some of APPS's sources put each expected value in a list of its own, and nothing says which.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in tests.outputs)
        for given, expected in zip(tests.inputs, tests.outputs, strict=True):
            arguments = [_with_number_keys(value) for value in (given if isinstance(given, list) else [given])]
            function = f"(Solution().{name} if hasattr(globals().get('Solution'), '{name}') else {name})"
            same = _same_or_wrapped if wrapped else _same_as_json
            yield _call(solution, "", f"{function}(*{harness.literal(arguments)})", expected, same)
    else:
        source = f"compile({_as_script(solution)!r}, 'main.py', 'exec')"
        script = f"__import__('sys').setrecursionlimit({harness.RECURSION_LIMIT}); exec({source})"
        for given, expected in zip(tests.inputs, tests.outputs, strict=True):
            yield ProgramTest(script, _text(given), functools.partial(_same_words, _text(expected)))


class _ReturnsToExits(ast.NodeTransformer):
    """Replaces each `return` outside a function with an exit."""

    found = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        self.found = True
        return [ast.Expr(node.value or ast.Constant(None)), ast.Raise(ast.Name("SystemExit"))]


def _as_script(solution: str) -> str:
    """Make a top-level `return` exit. APPS runs a program as a function's body, and its solutions rely on that."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = (returns := _ReturnsToExits()).visit(ast.parse(solution))
        return ast.unparse(tree) if returns.found else solution
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return solution


def _split(test: ast.expr) -> tuple[str, Any]:
    """Split an assertion into an expression and the value that it must have."""
    match test:
        case ast.Compare(left, [ast.Eq()], [right]):
            try:
                return ast.unparse(left), ast.literal_eval(right)
            except (ValueError, TypeError):
                pass
    # Any other condition has to be decided in the sandbox, which signals a pass with a value that cannot be guessed.
    token = secrets.token_hex(8)
    return f"{token!r} if ({ast.unparse(test)}) else None", token


def _call(solution: str, setup: str, expression: str, expected: Any, same: Callable[[Any, Any], bool]) -> ProgramTest:
    """Build a test that evaluates `expression` in the sandbox, and compares its value with `expected` by `same`."""

    def accepts(stdout: str) -> bool:
        _, marked, rest = stdout.rpartition(harness.MARK)
        text = rest.partition("\n")[0]
        if not marked or len(text) > 10 * len(harness.literal(expected)) + 100:  # Parsing megabytes takes gigabytes.
            return False
        try:
            return same(ast.literal_eval(text), expected)
        except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
            return False

    return ProgramTest(f"{_HARNESS}\nevaluate({solution!r}, {setup!r}, {expression!r})\n", "", accepts)


def _same_or_wrapped(value: Any, expected: list[Any]) -> bool:
    return _same_as_json(value, expected[0]) or _same_as_json(value, expected)


def _same_as_json(value: Any, expected: Any) -> bool:
    """Compare a value with one that was read from JSON, which has no tuples and only text as keys."""
    if isinstance(expected, list):
        same_length = isinstance(value, list | tuple) and len(value) == len(expected)
        return same_length and all(map(_same_as_json, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        value = {str(key): item for key, item in value.items()}
        return value.keys() == expected.keys() and all(_same_as_json(value[key], expected[key]) for key in value)
    if isinstance(expected, float) and isinstance(value, int | float):
        return _close(value, expected)
    return value == expected


def _with_number_keys(value: Any) -> Any:
    """Restore the integer keys of a dict that was read from JSON."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _same_words(expected: str, stdout: str) -> bool:
    wanted = expected.split()
    words = stdout.split(maxsplit=len(wanted))
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or (bool(_DECIMAL.fullmatch(expected)) and _close(float(word), float(expected)))
    except ValueError:
        return False


def _close(value: float, expected: float) -> bool:
    """The absolute tolerance shrinks with a small number, unless that may have been rounded to six places."""
    rounding = TOLERANCE / 2 if round(expected, 6) == expected else 0
    absolute = min(TOLERANCE, max(rounding, abs(expected) / 1000))
    return math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=absolute)


def _text(value: Any) -> str:
    """A test's input or output as text. A few of APPS's are lists of lines."""
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)
