"""Parses the columns that the `code`, `countdown` and `reasoning_gym` environments need in place of an answer.

The data loader and the scorers use the same functions, so a row that loads can be scored.
"""

import ast
import functools
import json
import keyword
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import as_structure
from nemo_rl.data.readers.rows import BadRow, Row, fold, show


@dataclass(frozen=True)
class InputsAndOutputs:
    """Tests in APPS's format: standard input and output or, if `function` is set, its arguments and results."""

    inputs: list[Any]
    outputs: list[Any]
    function: str | None

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Assertions:
    """Tests in MBPP's format, as the conditions of asserts. `setup` runs after the solution, and may use it."""

    conditions: list[ast.expr]
    setup: str

    def __len__(self) -> int:
        return len(self.conditions)


type CodeTests = InputsAndOutputs | Assertions


def code_tests(row: Row) -> CodeTests:
    """Read a coding problem's tests from `test_list`, `input_output` or verl's `ground_truth`."""
    row = _folded(row)
    if "test_list" in row and not row.get("input_output"):
        tests = _assertions(row)
    elif "input_output" in row:
        tests = _inputs_and_outputs(row["input_output"], "input_output")
    elif "inputs" in str(row.get("ground_truth")):  # as in verl's data
        tests = _inputs_and_outputs(row["ground_truth"], "ground_truth")
    else:
        raise BadRow("the `code` environment needs tests; give them in a column `input_output` or `test_list`")
    if not len(tests):
        raise Unusable("the problem has no tests")  # Any program would pass.
    return tests


def _inputs_and_outputs(cell: Any, column: str) -> InputsAndOutputs:
    try:
        tests = _parsed(cell or "{}")
    except TypeError:
        tests = cell
    except (ValueError, RecursionError):
        tests = as_structure(cell, column)
    match {"inputs": [], "outputs": []} if tests == {} else tests:
        case {"inputs": list(inputs), "outputs": list(outputs), **rest}:
            name = str(rest.get("fn_name") or "") or None
        case _:
            raise BadRow(f"`{column}` must hold the lists `inputs` and `outputs`, but it is {show(cell)}")
    if len(inputs) != len(outputs):
        raise Unusable("the tests have unequal numbers of inputs and outputs")
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise Unusable("`fn_name` is not the name of a Python function", show(name))
    return InputsAndOutputs(inputs, outputs, name)


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> Any:
    """Parse tests with a cache, because they can take megabytes and a row's samples are scored one after another."""
    return json.loads(text, parse_int=_long_int)


def _long_int(digits: str) -> int:
    """Parse an integer of any length. APPS has some with more digits than `int` accepts."""
    return int(Decimal(digits) if len(digits) > 4000 else digits)


def _assertions(row: Row) -> Assertions:
    lines = as_structure(row["test_list"] or [], "test_list")
    if not isinstance(lines, list):
        raise BadRow(f"`test_list` must be a list of assert statements, but it is {show(lines)}")
    imports = as_structure(row.get("test_imports") or [], "test_imports")
    return Assertions(list(map(_condition, lines)), "\n".join([*imports, row.get("test_setup_code") or ""]))


def _condition(line: Any) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # MBPP has strings such as "\d".
            statements = ast.parse(str(line).strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        statements = []
    match statements:
        case [ast.Assert(test)]:
            return test
    raise BadRow(f"each of `test_list` must be one assert statement, but one is {show(line)}")


def countdown_puzzle(row: Row) -> tuple[list[int], int]:
    """Return the numbers and the target of a Countdown row."""
    row = _folded(row)
    try:
        return [int(number) for number in as_structure(row["nums"], "nums")], int(row["target"])
    except (KeyError, TypeError, ValueError) as error:
        raise BadRow("the `countdown` environment needs whole numbers in the columns `nums` and `target`") from error


def reasoning_entry(row: Row) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the name and the settings of a reasoning-gym row's task, and the entry that it generated."""
    match row:
        case {"task": str(task), "task_config": dict(settings), "entry": dict(entry)}:
            return task, settings, entry
    raise BadRow("the `reasoning_gym` environment scores only the rows of `dataset_name: reasoning_gym`")


def _folded(row: Row) -> Row:
    return {fold(name): value for name, value in row.items()}


AGENT = "agent"
"""Stands among the names of an environment's rewards if an agent reads its rows, which then need no prompt."""

READERS: dict[str, Callable[[Row], Any]] = {
    "code": code_tests,
    "countdown": countdown_puzzle,
    "reasoning_gym": reasoning_entry,
}
"""The parser for each environment. It raises `BadRow` for a malformed row, and `Unusable` for one to drop."""
