"""Learns what a chat template writes before and after an assistant's turn, by rendering small probe conversations."""

import re
from functools import cached_property
from itertools import accumulate
from typing import Any

from nemo_rl.data.chat.marks import REASONING_FIELDS
from nemo_rl.data.chat.templates import MARK, QUESTION, Template, probe_call, probe_result, probe_tool
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.formats.messages import Message, common_length

_NEXT = "84026613975"
"""A placeholder for the content of the message after the one that holds `MARK`."""
_REPLY = {"role": "assistant", "content": MARK}


class Delimiters:
    """The text with which a template opens and closes an assistant's turn.

    Texts are compared in pieces, each an added token, a tag, a word or another character, so that two tokens never
    count as alike for their first few characters.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self._tokens = {token for token in template.added_tokens if token.strip()}
        tokens = map(re.escape, sorted(self._tokens, key=len, reverse=True))
        self._piece = re.compile("|".join([*tokens, r"<[^<>\s]+>|\w+|."]), re.DOTALL)
        self._openings: dict[str, tuple[list[str], list[str]]] = {}
        self._endings: dict[tuple[bool, str], tuple[str, str, list[str]]] = {}

    def opening(self, previous: str) -> tuple[list[str], list[str]]:
        """Return what may stand before a turn that follows a message of the role `previous`, likeliest first.

        The first list has the forms of the turn's header: the generation prompt, and then the beginnings of that and of
        an earlier turn's header, which may differ in a `<think>`. The second has the ends of the previous message.
        """
        if previous not in self._openings:
            before = [QUESTION, probe_call("."), probe_result(MARK)] if previous == "tool" else [_message("user", MARK)]
            asked = self._after_mark(before, ask=True)
            size = common_length(asked, self._after_mark(before))
            closing, header = asked[:size], asked[size:]
            earlier = self._after_mark([*before, _message("assistant", _NEXT), QUESTION])
            forms = _beginnings(header) + _beginnings(earlier[common_length(closing, earlier) :] if header else [])
            whole = "".join(header)
            headers = [*filter(None, [whole, whole.lstrip()]), *sorted(forms, key=len, reverse=True)]
            first = next((index for index, piece in enumerate(closing) if piece in self._tokens), 0)
            closings = _beginnings(closing[first:]) or ["".join(closing), ""]
            self._openings[previous] = headers, [""] if previous == "assistant" else closings
        return self._openings[previous]

    def ending(self, call: bool, following: str) -> tuple[str, str, list[str]]:
        """Return how a reply, or a tool `call`, ends before a message of the role `following`.

        The three results are the text that ends the turn, the last added token in that text or "", and the beginnings
        of what opens the next message.
        """
        if (call, following) not in self._endings:
            turn = [QUESTION, probe_call(MARK) if call else _REPLY]
            then = probe_result(_NEXT) if following == "tool" else _message(following, _NEXT)
            last, between = self._last_closing(call), self._after_mark([*turn, then])
            size = common_length(last, between)
            at = next((index for index in range(size, len(between)) if between[index].strip()), None)
            if at is not None and between[at] in self._tokens:
                if self.closes_turns:  # It may close the last turn with another token than the others.
                    closed = self._last_token(last[:size])
                    ends = not closed or (call and between[at] == self.ending(False, "user")[1])
                else:  # The model ends its turn by writing the next role's marker, as GLM does.
                    ends = following != "assistant"
                size = at + 1 if ends else size
            own = between[:size] if between else last
            self._endings[call, following] = "".join(own), self._last_token(own), _beginnings(between[size:])
        return self._endings[call, following]

    @cached_property
    def closes_turns(self) -> bool:
        """Whether the template writes an added token after the last reply of a conversation."""
        return bool(self._last_token(self._last_closing(False)))

    @cached_property
    def trailer(self) -> str:
        """The generation prompt of a template that writes it after every conversation, asked for or not."""
        question = [_message("user", MARK)]
        closing = self._after_mark([QUESTION, _REPLY])
        if not closing == self._after_mark(question) == self._after_mark([*question, _message("assistant", _NEXT)]):
            return ""
        ends = [index for index, piece in enumerate(closing) if piece in self._tokens]
        return "".join(closing[ends[0] + 1 :]).lstrip() if ends else ""

    @cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end a reply or a tool call. One that may also stand inside a turn is not among them."""
        ends = [self.ending(False, "user")[1], self._last_token(self._last_closing(False))]
        turns = [_message("assistant", _NEXT) | dict.fromkeys(REASONING_FIELDS, MARK)]
        if self._template.native_calls:
            ends.append(self.ending(True, "tool")[1])
            turns.append(probe_call(MARK, _NEXT))
        inside = {piece for turn in turns for piece in self._after_mark([QUESTION, turn])}
        return [token for token in dict.fromkeys(ends) if token and token not in inside]

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field of the last message whose reasoning the template shows, which may be `content`, or None."""
        forms = {name: {name: MARK} for name in REASONING_FIELDS} | {"content": {"content": f"<think>{MARK}</think>."}}
        texts = {name: self._render([QUESTION, _message("assistant", ".") | form]) for name, form in forms.items()}
        return next((name for name, text in texts.items() if MARK in text), None)

    def _last_closing(self, call: bool) -> list[str]:
        closing = "".join(self._after_mark([QUESTION, probe_call(MARK) if call else _REPLY]))
        return self._piece.findall(closing.removesuffix(self.trailer))

    def _last_token(self, pieces: list[str]) -> str:
        return next((piece for piece in reversed(pieces) if piece in self._tokens), "")

    def _after_mark(self, messages: list[Message], *, ask: bool = False) -> list[str]:
        """Return the pieces after `MARK`, up to `_NEXT` if the messages hold that. There are none if one is missing."""
        _, found, after = self._render(messages, ask=ask).rpartition(MARK)
        between, found_next, _ = after.partition(_NEXT)
        return self._piece.findall(between) if found and (found_next or _NEXT not in str(messages)) else []

    def _render(self, messages: list[Message], *, ask: bool = False) -> str:
        if any("tool_calls" in message for message in messages) and (form := self._template.native_calls):
            return self._template.attempt(form(messages), [probe_tool()], ask=ask) or ""
        return self._template.attempt(messages, None, ask=ask) or ""


def token_list(ids: object) -> list[int]:
    """Return a config's `eos_token_id`, which may be one id, a list or null, as a list."""
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def end_token_ids(tokenizer: Tokenizer, kwargs: dict[str, Any] | None) -> list[int]:
    """Return the ids that a model is trained to stop with: EOS, and those that end a turn in the chat template."""
    template = Template(tokenizer, kwargs)
    ids: list[Any] = [tokenizer.eos_token_id, *map(template.added_tokens.get, Delimiters(template).end_tokens)]
    return [token for token in dict.fromkeys(ids) if token is not None]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _beginnings(pieces: list[str]) -> list[str]:
    """Return the texts that the pieces begin with, longest first, except those of white space alone."""
    return [text for text in accumulate(pieces) if text.strip()][::-1]
