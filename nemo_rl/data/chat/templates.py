"""Renders conversations with the tokenizer's chat template, and finds each assistant turn in the text."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from nemo_rl.data.chat.tokenizer import Tokenizer, processor_of
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message, common_length
from nemo_rl.data.readers.rows import show

logger = logging.getLogger(__name__)

type Tools = list[dict[str, Any]] | None

MARK = "qzMARKzq"
"""A placeholder for a message's content, which shows where the template puts that content."""
BOILERPLATE = 64
"""The most characters that a template may put between the generation prompt and a turn's content."""
_MARKERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_NOT_FOUND = "an assistant turn cannot be found in the text", "mark it with {% generation %} in the chat template"
QUESTION = {"role": "user", "content": "?"}


class Template:
    """A tokenizer's chat template, with the recipe's `chat_template_kwargs`.

    Few templates mark the assistant's turns, or say which roles they support. This class finds out by rendering small
    probe conversations and comparing the texts.
    """

    def __init__(self, tokenizer: Tokenizer, kwargs: dict[str, Any] | None) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs or {}
        self._processor = processor_of(tokenizer)

    def render(self, messages: list[Message], tools: Tools, *, ask: bool = False) -> str:
        """Render the messages, with the generation prompt if `ask` is true. Raise `Unusable` if that fails."""
        try:
            options: dict[str, Any] = {"tools": tools, "tokenize": False, "add_generation_prompt": ask}
            shown = self._processor.as_content_parts(messages) if self._processor else messages
            text = str(self._tokenizer.apply_chat_template(shown, **options, **self._kwargs))
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable("the chat template refuses it", str(error)[:200]) from error
        return self._processor.expand_image_tokens(text, messages) if self._processor else text

    def fit(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Rewrite the system message, tools and tool calls as plain text wherever the template would drop them."""
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._fit_calls(messages)
        if tools and not self._shows_tools:
            listing = "You can call these tools:\n" + "\n".join(map(_dumps, tools))
            if messages[0]["role"] == "system":
                messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
            else:
                messages = [{"role": "system", "content": listing}, *messages]
            tools = None
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = _joined([messages[0] | {"role": "user"}, *messages[1:2]], "\n\n") + messages[2:]
        return messages, tools

    def spans(
        self, messages: list[Message], tools: Tools, text: str, turns: list[int], *, headers: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield the (start, end) character offsets in `text` of the messages with the indices `turns`.

        A span runs from the end of the generation prompt to the end of the turn. With `headers`, it includes the
        generation prompt.
        """
        marked = None if headers else self._marked(messages, tools)
        for turn in turns:
            start, end = marked[turn] if marked else self._span(messages, tools, text, turn)
            if turn + 1 < len(messages) and messages[turn + 1]["role"] == "tool":
                end = self._before_result(messages, tools, text, turn, start, end)
            if headers and turn:
                asked, plain = self.render(messages[:turn], tools, ask=True), self.render(messages[:turn], tools)
                header = asked[common_length(asked, plain) :]
                start -= next(size for size in range(len(header), -1, -1) if text.endswith(header[:size], 0, start))
            yield start, end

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

    def _marked(self, messages: list[Message], tools: Tools) -> dict[int, tuple[int, int]] | None:
        """Return the spans of the template's `{% generation %}` blocks, if it has one for each assistant turn."""
        source = self._tokenizer.get_chat_template(tools=tools)
        if self._processor or not _MARKERS.search(source):  # Its offsets would leave out the images' text.
            return None
        from transformers.utils.chat_template_utils import render_jinja_template

        options: dict[str, Any] = {"tools": tools, "chat_template": source, "return_assistant_tokens_mask": True}
        variables: dict[str, Any] = {**self._tokenizer.special_tokens_map, **self._kwargs}
        blocks: Any = render_jinja_template([messages], **options, **variables)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        return dict(zip(turns, blocks[1][0], strict=True)) if len(turns) == len(blocks[1][0]) else None

    def _span(self, messages: list[Message], tools: Tools, text: str, turn: int) -> tuple[int, int]:
        asked = self._attempt(messages[:turn], tools, ask=True)
        answered = self._attempt(messages[: turn + 1], tools)
        start = len(asked) if asked and text.startswith(asked) else None
        end = len(answered) if answered and text.startswith(answered) else None
        if start is not None and end is not None and start < end:
            return start, end

        # The template writes a turn differently once others follow it, as Qwen3's drops old reasoning. So put a mark
        # in the turn's place in the whole conversation: the turn is the part of the text that changes.
        stand_in = [*messages[:turn], {"role": "assistant", "content": MARK}]
        rest = messages[turn + 1 :]
        probe = self._attempt(stand_in + rest, tools)
        if probe is None or not text.endswith(probe.rpartition(MARK)[2]):
            # What follows may depend on this turn, as a tool's result does on its call.
            later = next((index for index, message in enumerate(rest) if message["role"] == "user"), len(rest))
            probe = self.render(stand_in + rest[later:], tools)
        before, found, after = probe.rpartition(MARK)
        if start is None or start > len(before):
            start = common_length(before, text)
        if end is None or end <= start:
            closing = self.render(stand_in, tools).rpartition(MARK)[2]
            size = common_length(closing, after)
            if self._first_special(closing):  # A turn may close with another token when it is not the last.
                size = max(size, len(self._first_special(after)))
            end = len(text) - len(after) + size if text.endswith(after) else -1
        if not found or start < len(before) - BOILERPLATE or end < start:
            raise Unusable(*_NOT_FOUND)
        return start, end

    def _before_result(self, messages: list[Message], tools: Tools, text: str, turn: int, start: int, end: int) -> int:
        """Move `end` back to the end of the tool call, if the template puts the result inside the same turn."""
        probe = [*messages[: turn + 1], messages[turn + 1] | {"content": MARK}, *messages[turn + 2 :]]
        result = common_length(self.render(probe, tools), text)
        if result >= end:
            return end
        answered = self.render(messages[: turn + 1], tools)
        while closing := self.last_special(answered):  # The tokens that end the call when nothing follows it.
            if (index := text.rfind(closing, start, result)) >= 0:
                return index + len(closing)
            answered = answered.rstrip().removesuffix(closing)
        if text.startswith(answered) and start < len(answered) <= result:
            return len(answered)
        raise Unusable(*_NOT_FOUND)

    def _first_special(self, text: str) -> str:
        return max((token for token in self.added_tokens if text.startswith(token)), key=len, default="")

    def last_special(self, text: str) -> str:
        """Return the added token that `text` ends with, ignoring white space, or "" if there is none."""
        text = text[-200:].rstrip()
        return max((token for token in self.added_tokens if text.endswith(token)), key=len, default="")

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {str(token): index for index, token in self._tokenizer.added_tokens_decoder.items()}

    def _attempt(self, messages: list[Message], tools: Tools, *, ask: bool = False) -> str | None:
        try:
            return self.render(messages, tools, ask=ask)
        except Unusable:
            return None

    @cached_property
    def _shows_system(self) -> bool:
        shown = MARK in (self._attempt([{"role": "system", "content": MARK}, QUESTION], None) or "")
        if not shown:
            logger.warning("The chat template has no system role, so a system message opens the first user message")
        return shown

    @cached_property
    def _shows_tools(self) -> bool:
        shown = MARK in (self._attempt([QUESTION], [_tool(MARK)]) or "")
        if not shown:
            logger.warning("The chat template does not show tools, so their schemas go in the system message")
        return shown

    @cached_property
    def _fit_calls(self) -> Any:
        """The first of the ways to rewrite tool calls under which the template shows both call and result."""
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": MARK + "1"}}}
        messages = [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": MARK + "2"},
        ]
        for form in (list, _arguments_as_json):
            text = self._attempt(form(messages), [_tool("f")]) or ""
            if MARK + "1" in text and MARK + "2" in text:
                return form
        logger.warning("The chat template does not show tool calls, so they are written in <tool_call> tags as text")
        return _calls_as_text


def _tool(name: str) -> dict[str, Any]:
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
