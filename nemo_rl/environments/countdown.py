"""The `countdown` environment: 1 when the tagged expression uses each of `nums` once and equals `target`, else 0."""

import ast
import operator
import re
from fractions import Fraction

from nemo_rl.data.formats.tasks import countdown_puzzle
from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.tags import tagged

_EXPRESSION = re.compile(r"[0-9+\-*/() ]{1,400}")
_SIGNS = str.maketrans("×÷−\n", "*/- ")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class CountdownScorer(Scorer):
    """Checks the expression in a reply's `<answer>` tags, which is parsed and never executed."""

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [float(_solves(tagged(episode.answer) or "", *episode.read(countdown_puzzle))) for episode in episodes]


def _solves(answer: str, numbers: list[int], target: int) -> bool:
    expression, equals, claimed = (part.strip() for part in answer.translate(_SIGNS).partition("="))
    if not _EXPRESSION.fullmatch(expression) or (equals and claimed != str(target)):
        return False
    if sorted(map(int, re.findall(r"\d+", expression))) != sorted(numbers):
        return False
    try:
        return _value(ast.parse(expression, mode="eval").body) == target
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False


def _value(node: ast.expr) -> Fraction:
    """Evaluate an expression in exact fractions, since 8 / (3 - 8 / 3) is not 24 in floating point."""
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("not one of the four operations")
