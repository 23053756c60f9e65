"""Renders conversations with the tokenizer's chat template, rewriting what the template could not show."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from nemo_rl.data.chat.tokenizer import Tokenizer, processor_of
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message
from nemo_rl.data.readers.rows import show

logger = logging.getLogger(__name__)

type Tools = list[dict[str, Any]] | None

MARK = "73915502864"
"""A placeholder for a message's content, which shows where the template puts that content."""
QUESTION = {"role": "user", "content": "?"}
_HOW_TO_CALL = '\nTo call one, write:\n<tool_call>\n{"name": "its name", "arguments": {...}}\n</tool_call>'


class Template:
    """A tokenizer's chat template, with the recipe's `chat_template_kwargs`.

    A template does not say which roles it supports. This class finds out by rendering small probe conversations.
    """

    def __init__(self, tokenizer: Tokenizer, kwargs: dict[str, Any] | None) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs or {}
        self._processor = processor_of(tokenizer)

    def render(self, messages: list[Message], tools: Tools, *, ask: bool = False, source: str | None = None) -> str:
        """Render the messages, with the generation prompt if `ask` is true. Raise `Unusable` if that fails.

        `source` is Jinja text to use in place of the tokenizer's.
        """
        try:
            options: dict[str, Any] = {"tools": tools, "tokenize": False, "add_generation_prompt": ask}
            options |= {"chat_template": source} if source else {}
            shown = self._processor.as_content_parts(messages) if self._processor else messages
            text = str(self._tokenizer.apply_chat_template(shown, **self._kwargs | options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable("the chat template refuses it", str(error)[:200]) from error
        return self._processor.expand_image_tokens(text, messages) if self._processor else text

    def fit(self, messages: list[Message], tools: Tools, *, explain: bool = False) -> tuple[list[Message], Tools]:
        """Rewrite the system message, tools and tool calls as plain text wherever the template would drop them.

        With `explain`, such a list of tools also says how to write a call.
        """
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._fit_calls(messages)
        if tools and not self._shows_tools:
            listing = "You can call these tools:\n" + "\n".join(map(_dumps, tools)) + _HOW_TO_CALL * explain
            if messages[0]["role"] == "system":
                messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
            else:
                messages = [{"role": "system", "content": listing}, *messages]
            tools = None
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = _joined([messages[0] | {"role": "user"}, *messages[1:2]], "\n\n") + messages[2:]
        return messages, tools

    def step_ends(self, messages: list[Message], tools: Tools, text: str, steps: Sequence[str]) -> list[int]:
        """Return the offset in `text` at which each step of the last message ends.

        Each step is searched for, because a template may change the white space between them.
        """
        _, found, after = self.render([*messages[:-1], messages[-1] | {"content": MARK}], tools).rpartition(MARK)
        start, ends = len(text) - len(after) if found and text.endswith(after) else 0, []
        for step in reversed(steps):  # From the end, since the prompt may quote a step.
            if (start := text.rfind(step, 0, start)) < 0:
                raise Unusable("the chat template rewrites a step", show(step))
            ends.append(start + len(step))
        return ends[::-1]

    def last_special(self, text: str) -> str:
        """Return the added token that `text` ends with, ignoring white space, or "" if there is none."""
        text = text[-200:].rstrip()
        return max((token for token in self.added_tokens if text.endswith(token)), key=len, default="")

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {str(token): index for index, token in self._tokenizer.added_tokens_decoder.items()}

    def attempt(self, messages: list[Message], tools: Tools, *, ask: bool = False) -> str | None:
        """Render the messages, or return None if the template refuses them."""
        try:
            return self.render(messages, tools, ask=ask)
        except Unusable:
            return None

    @cached_property
    def _shows_system(self) -> bool:
        shown = MARK in (self.attempt([{"role": "system", "content": MARK}, QUESTION], None) or "")
        if not shown:
            logger.warning("The chat template has no system role, so a system message opens the first user message")
        return shown

    @cached_property
    def _shows_tools(self) -> bool:
        shown = MARK in (self.attempt([QUESTION], [probe_tool(MARK)]) or "")
        if not shown:
            logger.warning("The chat template does not show tools, so their schemas go in the system message")
        return shown

    @cached_property
    def native_calls(self) -> Callable[[list[Message]], list[Message]] | None:
        """The form of a call's arguments, a mapping or JSON text, under which the template shows call and result."""
        for form in (list, _arguments_as_json):
            text = (
                self.attempt(form([QUESTION, probe_call(MARK + "1"), probe_result(MARK + "2")]), [probe_tool()]) or ""
            )
            if MARK + "1" in text and MARK + "2" in text:
                return form
        return None

    @cached_property
    def _fit_calls(self) -> Callable[[list[Message]], list[Message]]:
        if not self.native_calls:
            logger.warning(
                "The chat template does not show tool calls, so they are written in <tool_call> tags as text"
            )
        return self.native_calls or _calls_as_text


def probe_call(*arguments: str) -> Message:
    """Return an assistant message that calls `probe_tool` once with each of the arguments."""
    functions = [{"name": "f", "arguments": {"x": value}} for value in arguments]
    calls = [{"id": f"a1b2c3d4{at}", "type": "function", "function": own} for at, own in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_result(content: str) -> Message:
    return {"role": "tool", "tool_call_id": "a1b2c3d40", "name": "f", "content": content}


def probe_tool(name: str = "f") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "f", "parameters": parameters}}


def _arguments_as_json(messages: list[Message]) -> list[Message]:
    def convert(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": _dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(convert, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def result_as_text(result: Message) -> Message:
    """Turn a tool's result into a user message with `<tool_response>` tags."""
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _calls_as_text(messages: list[Message]) -> list[Message]:
    written = []
    for message in messages:
        if message["role"] == "tool":
            message = result_as_text(message)
        elif "tool_calls" in message:
            message = dict(message)
            calls = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        written.append(message)
    return _joined(written, "\n")


def _joined(messages: list[Message], separator: str) -> list[Message]:
    """Merge consecutive user messages, because many templates insist that roles alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            joined[-1] = joined[-1] | {"content": joined[-1]["content"] + separator + message["content"]}
        else:
            joined.append(message)
    return joined


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
