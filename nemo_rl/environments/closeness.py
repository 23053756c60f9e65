"""Decides when two numbers in a maths answer are equal. Only scorer processes import this module, and sympy with it.

math-verify rounds to six decimal places and drops differences under 1e-15, so all small numbers are equal to it. It has
no setting for a relative comparison, so the function that it calls for each pair of numbers is replaced. That also
covers the numbers in sets, intervals, matrices and equations.
"""

from typing import Any

import sympy
from math_verify import grader

_THEIRS = grader.sympy_numeric_eq
_PLACES, _SMALL = 6, sympy.Rational(1, 100)


def install() -> None:
    """Make math-verify compare by `_equal` in this process."""
    grader.sympy_numeric_eq = _equal


def _equal(a: Any, b: Any, *precisions: int) -> bool:
    """A decimal must be right to six places, or under 0.01 to six significant digits. Other numbers must be equal."""
    scalars = all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (a, b))
    if not scalars or all(grader.is_atomic_or_pct_atomic(side, sympy.Integer) for side in (a, b)):
        return bool(_THEIRS(a, b, *precisions))  # It calls back for each element, and takes 9% for 9.
    decimals = {value: sympy.Rational(str(value)) for value in a.atoms(sympy.Float) | b.atoms(sympy.Float)}
    a, b = (grader.safe_sympy_doit(side.xreplace(decimals)) for side in (a, b))
    if a == b or not (a.is_number and b.is_number):
        return a == b or sympy.expand(a - b) == 0  # If not, math-verify goes on to simplify the difference.
    size, gap = abs(a.evalf(30)), abs((a - b).evalf(30))
    if not (size.is_Float and gap.is_Number and gap.is_finite):  # Zero and infinity have no neighbours.
        return False
    if not decimals:
        return not (a - b).is_Rational and bool(gap < min(size, 1) * sympy.Float("1e-25"))
    places = _PLACES if size >= _SMALL else _PLACES - 1 - sympy.floor(sympy.log(size) / sympy.log(10.0) + 1e-12)
    return bool(2 * gap <= sympy.Integer(10) ** -places)
