"""Two tools, and questions that a small model cannot answer without them."""

import random
from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


# A model that was never taught to call tools needs one worked example. All rows share it, so it is computed once.
EXAMPLE = [
    {"role": "user", "content": "What is 52 times 17?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": {"a": 52, "b": 17}}}]},
    {"role": "tool", "content": "884"},
    {"role": "assistant", "content": "884"},
]


def problems() -> list[dict[str, Any]]:
    """Generate sums and products of three-digit numbers, each with its answer."""
    draw, rows = random.Random(0), []
    for _ in range(1000):
        (word, tool), a, b = draw.choice([("plus", add), ("times", multiply)]), *draw.sample(range(100, 1000), 2)
        question = {"role": "user", "content": f"What is {a} {word} {b}?"}
        rows.append({"messages": [*EXAMPLE, question], "answer": str(tool(a, b))})
    return rows
