"""Normalises the text, messages and tools of many data formats to the OpenAI form that chat templates expect.

The `as_*` functions take a cell's value and its column's name, and raise `BadRow` if the value is malformed.
"""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any

from nemo_rl.data.readers.json_files import parse
from nemo_rl.data.readers.rows import BadRow, fold, show

type Message = dict[str, Any]

MAX_MESSAGES = 10_000
IMAGE = "\ud800"
"""Marks the place of each of a message's `images` in its content. It is a lone surrogate, which no valid text holds."""
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_LABELS: dict[str, bool] = {word: True for word in ("true", "1", "1.0", "+")}
_LABELS.update({word: False for word in ("false", "0", "0.0", "-")})
_TURNS_AS_TEXT = re.compile(r"""\s*(?:\[\s*)?\{\s*["'](role|content|from|value|messages)["']\s*:""")
_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant):")


def as_text(value: Any, column: str) -> str:
    """Return a cell as text. A number keeps the spelling that it has in the file."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadRow(f"`{column}` holds half of a character, {show(value[error.start])}; remove it") from error
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or isinstance(value, dict | list | bytes) or (isinstance(value, float) and math.isnan(value)):
        raise BadRow(f"`{column}` must be text, but it is {show(value)}")
    return str(value)


def as_label(value: Any, column: str) -> bool:
    """Parse a boolean label as JSON, CSV or Math-Shepherd writes it."""
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise BadRow(f"`{column}` must hold true or false, 1 or 0, or + or -, but it holds {show(value)}")
    return label


def as_structure(value: Any, column: str) -> Any:
    """Parse a string that holds JSON or a Python literal, as CSV cells do. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse(value)
    except BadRow as error:
        try:
            # NumPy prints an array of dicts with line breaks in place of commas.
            return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadRow(f"`{column}`: {error}") from error


def decoded(cell: str, role: str, *, single: bool = False) -> Any:
    """Parse a CSV cell if it holds serialised messages, and otherwise return it as text, even if it is other JSON.

    A reply must be a list that ends with an assistant message or, with `single`, one such message. A prompt may also be
    an API request, `{"messages": [...]}`.
    """
    if _TURNS_AS_TEXT.match(cell):
        with suppress(BadRow):
            value = as_structure(cell, "")
            wrapped = isinstance(value, dict) and "messages" in value
            if isinstance(value, list) or (role == "user" if wrapped else single and isinstance(value, dict)):
                turns = as_turns(value, role, "")
                if turns and (role == "user" or turns[-1]["role"] == "assistant"):
                    return value
    return cell


def as_turns(value: Any, role: str, column: str) -> list[Message]:
    """Return the messages in a cell. Text becomes one message from `role`, unless it is a `Human:` transcript."""
    if isinstance(value, str) and _TRANSCRIPT_START.match(value):
        turns = _transcript("\n\n" + value.lstrip())
        # Without its blank lines, `Human:` may also open a text that only quotes a dialogue.
        asks = value.rstrip().endswith("\n\nAssistant:")
        if value.startswith("\n\nHuman:") or asks or ("\n\nAssistant:" in value and turns[-1]["role"] == role):
            value = turns
    if isinstance(value, dict):
        value = value["messages"] if isinstance(value.get("messages"), list) else [value]
    if not isinstance(value, list):
        return [{"role": role, "content": as_text(value, column)}]
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"`{column}` holds {len(value):,} messages, more than the limit of {MAX_MESSAGES:,}")
    return [_message(item, column) for item in value]


def as_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    """Return a cell's tool schemas in OpenAI's form, or None if it has none. Their parameters stay as written."""
    tools = as_structure(value, column) if value else None
    if not tools:
        return None
    tools = [as_structure(tool, column) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"`{column}` must be a list of tool schemas, but it is {show(value)}")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(item: Any, column: str) -> Message:
    if isinstance(item, str) and item.startswith("{"):  # `datasets` stores messages of unlike shapes as JSON text.
        item = as_structure(item, column)
    if not isinstance(item, dict):
        raise BadRow(f"`{column}` must hold messages with a role and content, but it holds {show(item)}")
    if len(item) == 2 and item.get("role") in ("user", "assistant", "system") and type(item.get("content")) is str:
        as_text(item["content"], column)
        return item  # The usual case, kept short for the sake of large files.
    message = {fold(key): value for key, value in item.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    if fold(speaker) not in ROLES:
        raise BadRow(f"a message in `{column}` has the role {show(speaker)}; use system, user, assistant or tool")
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if fold(speaker) in ("function_call", "tool_call"):
        content, calls = None, content
    if calls:
        calls = as_structure(calls, column)
        message["tool_calls"] = [_call(call, column) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise BadRow(f"a message in `{column}` has no content: {show(item)}")
    role = ROLES[fold(speaker)]
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if own := message.pop("images", None):  # Ollama's form
        own = own if isinstance(own, list) else [own]
        text: Any = content if _is_parts(content) else [{"type": "text", "text": content or ""}]
        content = [*({"type": "image", "image": image} for image in own), *text]
    return {"role": role} | _content("" if content is None else content, column) | message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content(content: Any, column: str) -> Message:
    """Split a message's content into its text and its images. An image is None if the image column supplies it."""
    if not _is_parts(content):
        return {"content": as_text(content, column)}
    text, images = "", []
    for part in content:
        if part["type"] in ("image", "image_url", "input_image"):
            text += IMAGE
            images.append(next(filter(None, map(part.get, ("image", "image_url", "url", "path", "bytes"))), None))
        elif "text" in part:
            text += as_text(part["text"], column)
        else:
            raise BadRow(f"a message in `{column}` has a part of type {show(part['type'])}; use only text and images")
    return {"content": text} | ({"images": images} if images else {})


def _call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in `{column}` names no function: {show(call)}")
    # OpenAI stores arguments as JSON text. Templates expect a mapping, and would quote the text a second time.
    arguments = as_structure(function.get("arguments") or function.get("parameters") or {}, f"{column}: arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _transcript(text: str) -> list[Message]:
    """Parse Anthropic's `Human: ... Assistant: ...` format, leaving out a final empty turn that asks for a reply."""
    parts = _TRANSCRIPT_TURN.split(text)
    turns = [
        {"role": ROLES[speaker.lower()], "content": content.removeprefix(" ")}
        for speaker, content in zip(parts[1::2], parts[2::2], strict=True)
    ]
    return turns if turns[-1]["content"] else turns[:-1]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    return len(first) if second[: len(first)] == first else sum(takewhile(bool, map(eq, first, second)))
