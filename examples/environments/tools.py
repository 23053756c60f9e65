"""Two tools, and questions that a small model cannot answer without them."""

import random
from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


TOOLS = {"times": multiply, "plus": add}


def solved(a: int, word: str, b: int) -> list[dict[str, Any]]:
    """Return a question, the call that answers it, the tool's result and the reply."""
    tool = TOOLS[word]
    return [
        {"role": "user", "content": f"What is {a} {word} {b}?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": tool.__name__, "arguments": {"a": a, "b": b}}}]},
        {"role": "tool", "content": str(tool(a, b))},
        {"role": "assistant", "content": f"It is {tool(a, b)}."},
    ]


def problems() -> list[dict[str, Any]]:
    """Generate sums and products of three-digit numbers, each with its answer."""
    # A model that was never taught to call tools needs worked examples. All rows share them, so they cost little.
    examples = solved(252, "times", 817) + solved(631, "plus", 490)
    draw, rows = random.Random(0), []
    for _ in range(1000):
        question, _, result, _ = solved(draw.randrange(100, 1000), draw.choice([*TOOLS]), draw.randrange(100, 1000))
        rows.append({"messages": [*examples, question], "answer": result["content"]})
    return rows
