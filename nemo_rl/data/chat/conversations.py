"""Turns messages into token ids and a loss mask.

A conversation is rendered and tokenised once, as a whole, so its ids are those of `apply_chat_template`.
"""

import bisect
import re
from collections.abc import Sequence
from typing import Any

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chat.templates import Template, Tools
from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS, Tokenizer, special_tokens
from nemo_rl.data.chat.turns import Omission, TurnFinder
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message, common_length

CHARACTERS_PER_TOKEN = 32
"""Text beyond this many characters for each token allowed is tokenised only if the limit is not yet reached."""


class Chat:
    """Tokenises prompts and conversations with a chat template, adding BOS and EOS as the `data` section asks.

    Each method may stop tokenising once it has more than `limit` tokens, so that a huge row costs little. The caller
    truncates or drops the result.
    """

    def __init__(self, tokenizer: Tokenizer, kwargs: dict[str, Any] | None, data: DataConfig) -> None:
        self._tokenizer, self._template, self._data = tokenizer, Template(tokenizer, kwargs), data
        self._turns = TurnFinder(tokenizer, self._template)
        self._bos = bos_to_add(tokenizer, data.add_bos)
        self._eos = str(tokenizer.eos_token or "")
        self._special = set(special_tokens(tokenizer))

    def prompt(self, messages: list[Message], tools: Tools, limit: int) -> tuple[list[int], bool]:
        """Return a prompt's ids, with the generation prompt, and whether the whole text was tokenised."""
        text = self._template.render(*self._template.fit(messages, tools), ask=True)
        encoding, whole = self._tokenise(self._missing_bos(text) + text, limit, offsets=False)
        return encoding["input_ids"], whole

    def conversation(
        self, messages: list[Message], tools: Tools, trained: list[int], limit: int
    ) -> tuple[list[int], list[bool], list[Omission]]:
        """Return a conversation's ids, its loss mask, and what the chat template keeps from being trained on.

        `trained` lists the indices of the messages to train on.
        """
        fitted, tools = self._template.fit(messages, tools)
        renumbered = dict(zip(_assistant_turns(messages), _assistant_turns(fitted), strict=True))
        opening, text, closing = self._render(fitted, tools)
        full = opening + text + closing
        encoding, _ = self._tokenise(full, limit, offsets=bool(self._tokenizer.is_fast))
        ids = encoding["input_ids"]
        ends = [end for _, end in encoding["offset_mapping"]] if "offset_mapping" in encoding else None

        def tokens_before(character: int) -> int:
            """Count the tokens that end at or before this character offset in `text`."""
            if ends is not None:
                return bisect.bisect_right(ends, character + len(opening))
            prefix = self._tokenise(full[: character + len(opening)], limit, offsets=False)[0]["input_ids"]
            return common_length(prefix, ids)

        mask = [False] * len(ids)
        turns = [renumbered[turn] for turn in trained]
        headers, closed = not self._data.add_generation_prompt, bool(closing) or self._data.add_eos is False
        spans, omissions = self._turns.find(fitted, tools, text, turns, headers=headers, closed=closed)
        for turn, (start, end) in spans:
            first, last = tokens_before(start), tokens_before(end)
            if first >= limit:
                break
            if closing and turn == len(fitted) - 1:
                last = len(ids)
            elif start < end and last < len(ids) and self._joins_next_turn(encoding, last, end + len(opening)):
                last += 1
            mask[first:last] = [True] * (last - first)
        return ids, [False, *mask[1:]], omissions

    def scored(
        self, messages: list[Message], tools: Tools, limit: int, steps: Sequence[str] = ()
    ) -> tuple[list[int], list[int]]:
        """Tokenise a conversation for a reward model, to the same ids as `conversation` gives.

        Return the ids and, for a process reward model, the index of the token in which each of the last message's
        `steps` ends.
        """
        fitted, tools = self._template.fit(messages, tools)
        opening, text, closing = self._render(fitted, tools)
        encoding, _ = self._tokenise(opening + text + closing, limit, offsets=bool(steps and self._tokenizer.is_fast))
        ids, ends = encoding["input_ids"], [end for _, end in encoding.get("offset_mapping", ())]

        def last_token(character: int) -> int:
            """Find the token in which a step ends. It may extend past the step, as `.\\n` does."""
            if ends:
                before = bisect.bisect_right(ends, character)
                return before - (before > 0 and ends[before - 1] == character)
            prefix = self._tokenise((opening + text)[:character], limit, offsets=False)[0]["input_ids"]
            return min(common_length(prefix, ids), len(prefix) - 1)

        places = self._template.step_ends(fitted, tools, text, steps) if steps else []
        return ids, [last_token(len(opening) + place) for place in places]

    def _render(self, fitted: list[Message], tools: Tools) -> tuple[str, str, str]:
        """Return the BOS to add, the template's text and the end token to add. The first and the last may be empty."""
        text = self._template.render(fitted, tools)
        return self._missing_bos(text), text, self._missing_end(fitted[-1], text)

    def _joins_next_turn(self, encoding: Any, index: int, end: int) -> bool:
        """Whether an ordinary token holds both a turn's last characters and what follows, as `.\\n` may."""
        straddles = "offset_mapping" in encoding and encoding["offset_mapping"][index][0] < end
        return straddles and encoding["input_ids"][index] not in self._template.added_tokens.values()

    def _missing_bos(self, text: str) -> str:
        return "" if text.startswith(self._bos) else self._bos

    def _missing_end(self, last: Message, text: str) -> str:
        if last["role"] != "assistant" or self._data.add_eos is False or text.rstrip().endswith(self._eos):
            return ""
        if self._data.add_eos:
            return self._eos
        delimiters, ending = self._turns.delimiters, self._template.last_special(text)
        if delimiters.closes_turns and (ending or delimiters.trailer):
            return ""
        if "tool_calls" in last:  # The marker of the tool's result may be what ends a call.
            return token if (token := delimiters.ending(True, "tool")[1]) not in ("", ending) else self._eos
        # The message may spell out its own end token. One that is not special, such as </think>, is only text.
        return "" if ending in self._special else self._eos

    def _tokenise(self, text: str, limit: int, *, offsets: bool) -> tuple[Any, bool]:
        size = CHARACTERS_PER_TOKEN * (limit + 256)
        if broken := re.search("[\ud800-\udfff]", text):  # Contents are checked at load, but not tools.
            raise Unusable("it holds half of a character", ascii(broken[0]))
        while True:
            # The template has written the special tokens; letting the tokenizer add its own would double the BOS.
            encoding: Any = self._tokenizer(
                text[:size], add_special_tokens=False, return_offsets_mapping=offsets, verbose=False
            )
            if size >= len(text) or len(encoding["input_ids"]) > limit + 128:  # The last few may end mid-word.
                return encoding, size >= len(text)
            size *= 4


def bos_to_add(tokenizer: Tokenizer, add_bos: bool | None) -> str:
    """Return the BOS token that a text must begin with under `data.add_bos`, or ""."""
    if add_bos is None:
        add_bos = tokenizer.chat_template == JOIN_CONTENTS and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return str(tokenizer.bos_token or "") if add_bos else ""


def _assistant_turns(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]
