"""The test harness, whose source runs in the sandbox. It loads a solution and prints an expression's value.

The value is compared outside the sandbox, so neither an early exit nor an object that equals everything passes a test.
A remote sandbox may have another Python, so this file keeps to the standard library and to older syntax.
"""

import numbers
import sys
import types
from typing import Any

RECURSION_LIMIT = 100_000
MARK = "\n#value "

# Function-call problems come from sites that import these for their users.
_PRELUDE = """
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
from typing import *
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache, reduce
from heapq import heapify, heappop, heappush
from itertools import accumulate, combinations, permutations, product
from math import ceil, floor, gcd, inf, sqrt
"""


def literal(value: Any) -> str:
    """Write a value as text for `ast.literal_eval`. A subclass, such as a Counter, is written as its built-in type."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return "{" + "".join(f"{literal(key)}:{literal(item)}," for key, item in value.items()) + "}"
    for kinds, brackets in ((list, "[]"), (tuple, "()"), ((set, frozenset), "{}")):
        if isinstance(value, kinds):
            text = brackets[0] + "".join(f"{literal(item)}," for item in value) + brackets[1]
            return "set()" if text == "{}" else text
    if value is None or isinstance(value, (bool, str, bytes, complex)):
        return ascii(value)
    if isinstance(value, int):
        return hex(value)  # Python refuses to read very long decimals.
    if isinstance(value, numbers.Number):
        return repr(float(value)).replace("inf", "1e999")  # pyright: ignore[reportArgumentType]
    raise TypeError(f"a {type(value).__name__} cannot be compared")


def evaluate(solution: str, setup: str, expression: str) -> None:
    """Run the solution and the tests' setup code, then print `MARK` and the value of `expression`."""
    stdout = sys.stdout
    module = sys.modules["solution"] = types.ModuleType("solution")  # not `__main__`, so that a demo does not run
    sys.setrecursionlimit(RECURSION_LIMIT)
    for source in (_PRELUDE, solution, setup):
        exec(source, vars(module))
    print(MARK + literal(eval(expression, vars(module))), file=stdout, flush=True)
