"""Finds the assistant's turns in a rendered conversation, and what it said that they lack.

The work is linear in the conversation's length: one more rendering shows where each message stands, and the template's
delimiters are then looked for between one message and the next.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from nemo_rl.data.chat.delimiters import Delimiters
from nemo_rl.data.chat.marks import NOT_FOUND, MarkedConversation, Part, with_marked_blocks
from nemo_rl.data.chat.templates import Template, Tools
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message, common_length

type Span = tuple[int, int]


@dataclass(frozen=True)
class Omission:
    """Something in a row that is not trained on. It is the same for all rows with this cause."""

    what: str
    advice: str
    """What to do about it. `{key}` stands for the recipe's key of the chat template."""


@dataclass
class _Passage:
    """A stretch of the text that holds parts of one message. A template may split a message into several passages."""

    message: int
    role: str
    first: Part
    last: Part
    start: int
    end: int


class TurnFinder:
    """Finds the text to train on under one chat template."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.delimiters = Delimiters(template)

    def find(
        self, messages: list[Message], tools: Tools, text: str, turns: list[int], *, headers: bool, closed: bool
    ) -> tuple[list[tuple[int, Span]], list[Omission]]:
        """Return the spans of `text` that belong to the messages with the indices `turns`, and what those spans lack.

        A span runs from the end of the generation prompt to the end of the turn. With `headers`, it includes the
        generation prompt. `closed` says that the caller sees to the end of the last turn. Each span comes with the
        index of its message.
        """
        marked = MarkedConversation(messages)
        source = with_marked_blocks(self._tokenizer.get_chat_template(tools=tools))
        marks, blocks = marked.locate(self._template.render(marked.messages, tools, source=source), text)
        passages = list(_passages(messages, marks, len(text)))
        assistant = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        block_of = dict(zip(assistant, blocks, strict=True)) if len(blocks) == len(assistant) and not headers else {}

        spans: dict[int, list[Span]] = {turn: [] for turn in turns}
        omissions = []
        done, previous = 0, "assistant"
        for passage, following in zip(passages, [*passages[1:], None], strict=False):
            limit = following.start if following else len(text)
            start = self._start(text, done, passage, previous, headers) if passage.message in spans else done
            said = start if passage.end < 0 else passage.end
            end = said + _matched(text, said, limit, passage.last.after)
            if passage.role == "assistant":
                end = self._end(text, end, passage, following)
            if passage.message in spans:
                span, block = (start, end), block_of.get(passage.message)
                if block and done <= block[0] < limit and min(said, passage.start) <= block[1] <= limit:
                    span = block[0], block[1] if self._stops(text, said, block[1]) else max(end, block[1])
                spans[passage.message].append(span)
                goes_on = following.role == "assistant" if following else closed
                if not goes_on and not self._stops(text, said, span[1]):
                    omissions.append(_NO_STOP)
            done, previous = end, passage.role
        omissions = list(dict.fromkeys([*self._left_out(messages, text, marked.parts, spans), *omissions]))
        return sorted(((turn, span) for turn in spans for span in spans[turn]), key=lambda pair: pair[1]), omissions

    def _start(self, text: str, done: int, passage: _Passage, previous: str, with_header: bool) -> int:
        """Return where a turn starts, between `done`, where the previous message ends, and its first part."""
        headers, closings = self.delimiters.opening(previous)
        for header in headers:
            if (at := text.find(header, done, passage.start)) >= 0:
                return at if with_header else at + len(header)
        for closing in closings if done else ():
            if (at := text.find(closing, done, passage.start)) >= 0:
                return at + len(closing)
        if passage.first.kind == "tool call":
            raise Unusable(*NOT_FOUND)
        forms = passage.first.before, passage.first.before.lstrip()
        return passage.start - next((len(form) for form in forms if text.endswith(form, done, passage.start)), 0)

    def _end(self, text: str, said: int, passage: _Passage, following: _Passage | None) -> int:
        """Return where a turn ends, between the offset `said`, where its last part ends, and the next message."""
        if not following:
            return max(said, len(text) - len(self.delimiters.trailer) * text.endswith(self.delimiters.trailer))
        call = passage.last.kind == "tool call"
        ending, token, openings = self.delimiters.ending(call, following.role)
        if not call and (size := _matched(text, said, following.start, ending)):
            return said + size
        # A call's arguments follow its name, and may hold any text, so its end is looked for from the right.
        if token and (at := (text.rfind if call else text.find)(token, said, following.start)) >= 0:
            tail = ending[ending.rindex(token) :]
            return at + common_length(tail, text[at : min(at + len(tail), following.start)])
        if not call:
            return said
        found = (text.rfind(opening, said, following.start) for opening in openings)
        return next((at for at in found if at >= 0), following.start)

    def _stops(self, text: str, said: int, end: int) -> bool:
        """Whether a token that stops sampling ends a turn's own words, at `said`, or follows them before `end`."""
        tokens = map(str, filter(None, (self._tokenizer.eos_token, *self.delimiters.end_tokens)))
        return any(token in text[max(said - len(token), 0) : end] for token in tokens)

    def _left_out(
        self, messages: list[Message], text: str, parts: list[Part], spans: dict[int, list[Span]]
    ) -> Iterator[Omission]:
        """Yield what a trained message says outside its spans, and each other message that the template drops whole."""
        for index, group in groupby(parts, lambda part: part.message):
            own, message = [part for part in group if part.text], messages[index]
            if index not in spans:
                if own and message["role"] != "assistant" and all(max(part.start, part.end) < 0 for part in own):
                    yield Omission(f"the chat template leaves out a {message['role']} message", _OTHER_TEMPLATE)
                continue
            shown = [part for part in own if _is_whole(part, text)]
            trained = {part for part in shown if any(a <= part.start and part.end <= b for a, b in spans[index])}
            repeated = {part.text for part in trained if part.kind == "reasoning"}  # Servers may give two fields.
            written = "".join(text[start:end] for start, end in spans[index])
            if trained.issuperset(own) and not all(word in written for word in _argument_words(message)):
                what = "the chat template leaves out an argument of a tool call, which is not trained on"
                yield Omission(what, _OTHER_TEMPLATE)
            for part in own:
                if part in trained or (part.kind == "reasoning" and part.text in repeated):
                    continue
                name = _NAMES["beside" if part.kind == "text" and "tool_calls" in message else part.kind]
                if _is_whole(part, text):
                    what = f"the chat template's {{% generation %}} block leaves out {name}, which is not trained on"
                    yield Omission(what, "move the block's ends, or remove them")
                else:
                    advice = self._reasoning_advice(message) if part.kind == "reasoning" else _OTHER_TEMPLATE
                    yield Omission(f"the chat template leaves out {name}, which is not trained on", advice)

    def _reasoning_advice(self, message: Message) -> str:
        field = self.delimiters.reasoning_field
        if not field:
            return _OTHER_TEMPLATE + ", or turn on its reasoning in {key}_kwargs"
        if field == "content" and "</think>" not in message["content"]:
            return "put the reasoning in the content, between <think> and </think>"
        if field != "content" and field not in message and "</think>" not in message["content"]:
            return f"put the reasoning in the message's `{field}`, which the template reads"
        return f"it shows a last turn's `{field}`, so end a row at each turn with reasoning, or {_OTHER_TEMPLATE}"


_OTHER_TEMPLATE = "set {key} to a template that keeps it"
_NO_STOP = Omission(
    "an assistant turn ends with no token that stops sampling, so stopping there is not trained",
    "train on last turns alone, or set {key} to a template that ends each turn with a special token",
)
_NAMES = {
    "text": "some of the assistant's text",
    "beside": "the assistant's text beside a tool call",
    "reasoning": "the assistant's reasoning",
    "tool call": "one of the assistant's tool calls, or its name",
}


def _passages(messages: list[Message], marks: list[tuple[Part, int]], size: int) -> Iterator[_Passage]:
    """Group the marks by message. A call that the template writes without the tool's name has none, and no `end`."""
    located = {part.message for part, _ in marks}
    unnamed = deque(index for index, own in enumerate(messages) if "tool_calls" in own and index not in located)
    for index, group in groupby([*marks, (Part(len(messages), "text", ""), size)], lambda mark: mark[0].message):
        own = list(group)
        while unnamed and unnamed[0] < index:
            call = Part(unnamed.popleft(), "tool call", "")
            yield _Passage(call.message, "assistant", call, call, own[0][1], -1)
        if index < len(messages):
            yield _Passage(index, messages[index]["role"], own[0][0], own[-1][0], own[0][1], own[-1][1])


def _matched(text: str, start: int, limit: int, expected: str) -> int:
    """Return the length of `expected` if it stands at `start`, perhaps trimmed at one end, and otherwise 0."""
    forms = expected, expected.rstrip(), expected.lstrip()
    return next((len(form) for form in forms if text.startswith(form, start, limit)), 0)


def _is_whole(part: Part, text: str) -> bool:
    """Whether the template shows all of a part. It may escape characters, or change white space."""
    if min(part.start, part.end) < 0:
        return False
    shown = text[part.start : part.end]
    return shown == part.text or len("".join(shown.split())) >= len("".join(part.text.split()))


def _argument_words(message: Message) -> Iterator[str]:
    """Yield a word of each text or whole number that a message's calls take, since escaping may change all else."""
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        for value in arguments.values() if isinstance(arguments, dict) else [arguments]:
            if isinstance(value, str | int) and not isinstance(value, bool):
                yield from re.findall("[A-Za-z0-9]+", str(value)[:100])[:1]
