"""How model families write reasoning and tool calls, as response templates for transformers' `parse_response`."""

import re
from typing import Any

from nemo_rl.data.chat.templates import MARK

type Spec = dict[str, Any]

THINK = "<think>", "</think>"
_HEADER = r"(?:<\|start\|>assistant)?"  # gpt-oss writes one before each channel but the first, which the prompt has
_WHOLE = {"content": "json", "transform": {"function": "{content}"}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}


def _tagged(name: str, argument: str, end: str, close: str) -> Spec:
    """Describe a call with a tag for each argument. It opens only if it is whole, or arguments would be lost."""
    unnamed = re.sub(r"\?P<\w+>", "?:", argument)
    return _NAMED | {
        "open_pattern": rf"<tool_call>\s*{name}(?=(?>\s*{unnamed})*\s*{end})",
        "close_pattern": close,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
    }


CALLS: dict[str, tuple[str, Spec]] = {
    "qwen3_coder": (
        r"<tool_call>\s*<function=f>",
        _tagged(
            r"<function=(?P<name>[^<>\s]+)>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "</function>",
            r"(?<=(?:</parameter>|<function=[^<>\s]+>)\s*)</function>(?:\s*</tool_call>)?",
        ),
    ),
    "glm": (
        r"<tool_call>f\s*<arg_key>",
        _tagged(
            r"(?P<name>[\w.:/-]+)",
            r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
            "</tool_call>",
            r"(?<=(?:</arg_value>|<tool_call>\s*[\w.:/-]+)\s*)</tool_call>",
        ),
    ),
    "gemma4": (
        r"<\|tool_call>call:f",
        _NAMED
        | {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
    ),
    "gpt_oss": (
        r"to=functions\.f<\|channel\|>",
        _NAMED
        | {  # The recipient stands before the channel or after it.
            "open_pattern": _HEADER + r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^<\s]+)"
            r"(?:<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
        },
    ),
    "mistral": (
        r"\[TOOL_CALLS\]f\[",
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}", "id": "{id}"}},
        },
    ),
    "mistral_json": (r"\[TOOL_CALLS\]\s*\[", _WHOLE | {"open": "[TOOL_CALLS]"}),
    "llama3": (
        rf'{{"name": "f", "parameters": {{"x": "{MARK}',
        _WHOLE | {"open_pattern": r'(?:\A|<\|python_tag\|>)\s*(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)")'},
    ),
    "hermes": (r'<tool_call>\s*\[?{"name": "f"', _WHOLE | {"open": "<tool_call>", "close": "</tool_call>"}),
}
"""By the name of a form: a pattern that finds it in the rendering of `probe_call(MARK)`, and its `tool_calls` field."""

_REASONING = {
    "<|channel|>analysis": (_HEADER + r"<\|channel\|>analysis<\|message\|>", "<|end|>"),
    "<|channel>": (r"<\|channel>(?:thought\b)?", "<channel|>"),
    "[THINK]": (r"\[THINK\]", "[/THINK]"),
    "think>": (r"\A\s*<think>", THINK[1]),
}
"""By a marker in the chat template's source: the pattern that opens the reasoning, and the text that closes it."""


def response_template(form: str, chat_template: str) -> Spec:
    """Return the response template for calls of this form, with reasoning if the chat template knows of any."""
    text = {"repeats": True, "join": "\n"}
    fields: dict[str, Spec] = {"content": dict(text), "tool_calls": CALLS[form][1] | {"repeats": True}}
    if form == "gpt_oss":
        fields["content"]["close_pattern"] = _HEADER + r"<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>"
    left_open = ""
    if marker := next((marker for marker in _REASONING if marker in chat_template), None):
        opening, close = _REASONING[marker]
        fields["reasoning_content"] = text | {"open_pattern": opening, "close": close}
        left_open = "(?:{}\\s*)?".format(opening.removeprefix(r"\A\s*"))
    # Of the prompt, only a marker at its end that opens the reasoning is part of the reply.
    return {"start_anchor_pattern": rf"\A(?>.*?(?={left_open}\Z))", "fields": fields}
