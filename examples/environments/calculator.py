"""A calculator as a tool. A reply that calls it gets the result, and any other reply is the final answer."""

import ast
import json
import operator
import random
import re
from fractions import Fraction
from typing import Any

from nemo_rl.environments.interface import EnvironmentInterface, EnvironmentReturn, MessageLog

MAX_CHARACTERS = 200
"""With no powers among the operators, this also bounds the size of every number and the depth of the tree."""
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "2 * (3 + 4)"}}</tool_call>'
TOOL = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Works out an expression of numbers, + - * / and brackets.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
    },
}


def problems() -> list[dict[str, Any]]:
    """Generate the dataset: questions that need the calculator, each with its tool definition and its answer."""
    draw, rows = random.Random(0), []
    for _ in range(2000):
        a, b, c = (draw.randrange(100, 1000) for _ in range(3))
        question = f"What is {a} * {b} + {c}? Call the calculator like this: {CALL} Then give the number."
        rows.append({"messages": [{"role": "user", "content": question}], "tools": [TOOL], "answer": str(a * b + c)})
    return rows


class Calculator(EnvironmentInterface[dict[str, Any]]):
    """The reward is 1 if the final answer's last number is the row's `ground_truth`."""

    def step(
        self, message_log_batch: list[MessageLog], metadata: list[dict[str, Any]]
    ) -> EnvironmentReturn[dict[str, Any]]:
        observations, rewards, terminateds = [], [], []
        for log, row in zip(message_log_batch, metadata, strict=True):
            reply = log[-1]["content"]
            calls = [part.partition("</tool_call>")[0] for part in reply.split("<tool_call>")[1:]]
            numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
            observations.append({"role": "tool", "name": "calculator", "content": "\n".join(map(run, calls))})
            rewards.append(float(not calls and numbers[-1:] == [str(row["ground_truth"])]))
            terminateds.append(not calls)
        return EnvironmentReturn(observations, metadata, [None] * len(rewards), rewards, terminateds)


def run(call: str) -> str:
    """Return the result of one tool call. A bad call gets an error message, which the model can learn from."""
    try:
        parsed = json.loads(call)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"name": "calculator", "arguments": {"expression": str(expression)}}:
            return calculate(expression)
    return f"Error: write a call like {CALL}"


def calculate(expression: str) -> str:
    if len(expression) > MAX_CHARACTERS:
        return f"Error: use at most {MAX_CHARACTERS} characters."
    try:
        if not re.fullmatch(r"[0-9.+\-*/() ]+", expression):
            raise ValueError(expression)
        result = value(ast.parse(expression.strip(), mode="eval").body)
    except ZeroDivisionError:
        return "Error: division by zero."
    except (SyntaxError, ValueError):
        return "Error: use only numbers, + - * / and brackets."
    return str(result) if result.denominator == 1 else f"{float(result):.12g}"


def value(node: ast.expr) -> Fraction:
    """Evaluate a parsed expression exactly. The model's text is never executed."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value(left), value(right))
    raise ValueError("not arithmetic")
