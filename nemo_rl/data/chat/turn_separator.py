"""Builds the turn separator of a multi-turn rollout: the token ids between one sampled reply and the next.

The conversation so far is never rendered again, because a template may rewrite earlier turns, and the text may tokenise
to other ids than were sampled. Instead the template renders a placeholder for the reply, and only the text after the
placeholder is tokenised.
"""

import itertools
import logging
import re
import threading
import uuid
from functools import cached_property
from typing import Any

from nemo_rl.data.chat.conversations import CHARACTERS_PER_TOKEN
from nemo_rl.data.chat.templates import QUESTION, Template, result_as_text
from nemo_rl.data.chat.tokenizer import Tokenizer, special_tokens
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


class TurnSeparator:
    """Tokenises the text between two replies under one chat template. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, kwargs: dict[str, Any] | None) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer, kwargs)
        self._lock = threading.Lock()
        self._reply, self._cut = uuid.uuid4().hex, uuid.uuid4().hex  # marks that no observation can hold
        self._added = {index: text for text, index in self._template.added_tokens.items()}
        self._special = re.compile("|".join(map(re.escape, special_tokens(tokenizer))) or "(?!)")
        try:
            self._after_reply(QUESTION, 1)
        except Unusable as error:
            raise UserError(
                f"grpo.max_rollout_turns is above 1, and a second turn cannot be written: {': '.join(error.args)}; "
                "set policy.tokenizer.chat_template to a template that takes several turns"
            ) from error

    def between(self, so_far: list[int], observation: Message, replies: int, limit: int) -> list[int] | None:
        """Return the ids that close the assistant's turn, give the observation and prompt the next reply.

        `so_far` holds the conversation's ids up to the end of its newest reply, and `replies` counts its replies.
        Return None if more than `limit` ids are needed. Raise `Unusable` if the template refuses the observation.
        """
        if len(observation["content"]) > CHARACTERS_PER_TOKEN * (limit + 256):
            return None
        content = observation["content"].encode(errors="replace").decode()  # a tokenizer refuses half a character
        # A tool may echo anything. A cut inside each special token keeps it text, so that it cannot forge a turn.
        content = self._special.sub(lambda found: found[0][0] + self._cut + found[0][1:], content)
        with self._lock:
            text = self._after_reply(self._as_message(observation | {"content": content}), replies)
            first, *rest = self._without_sampled_end(text, so_far).split(self._cut)
            ids = self._encode_after(self._added.get(so_far[-1], ""), first)
            ids += [token for piece in rest for token in self._encode_after("", piece)]
        return ids if len(ids) <= limit else None

    def _without_sampled_end(self, text: str, so_far: list[int]) -> str:
        """Remove from `text` the end-of-turn tokens that the model has sampled itself. Command R7B has two."""
        closing = ""
        for token in itertools.takewhile(self._added.__contains__, reversed(so_far)):
            closing = self._added[token] + closing
            if text.lstrip().startswith(closing):
                return text.lstrip().removeprefix(closing)
        return text

    def _as_message(self, observation: Message) -> Message:
        if observation["role"] != "tool":
            return {"role": "user", "content": observation["content"]}
        return observation if self._shows_results else result_as_text(observation)

    @cached_property
    def _shows_results(self) -> bool:
        """Whether the template renders a tool message after a plain-text reply. Some do only after a parsed call."""
        try:
            shown = self._cut in self._after_reply({"role": "tool", "content": self._cut}, 1)
        except Unusable:
            shown = False
        if not shown:
            logger.warning("The chat template does not show a tool's result after text, so it goes in a user message")
        return shown

    def _after_reply(self, observation: Message, replies: int) -> str:
        # There is no system message and no tool, which some templates would repeat in the newest user message.
        earlier = [QUESTION, {"role": "assistant", "content": "."}] * (replies - 1)
        messages = [*earlier, QUESTION, {"role": "assistant", "content": self._reply}, observation]
        _, found, after = self._template.render(*self._template.fit(messages, None), ask=True).rpartition(self._reply)
        if not found:
            raise Unusable("the chat template leaves out the assistant's earlier reply")
        return after

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Tokenise `text` as it would be after `before`. On its own, SentencePiece would prefix it with a space."""
        for anchor in filter(None, (before, "\n", "0")):
            known, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
