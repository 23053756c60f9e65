"""Builds the turn separator of a multi-turn rollout: the token ids between one sampled reply and the next.

The conversation so far is never rendered again, because a template may rewrite earlier turns, and the text may tokenise
to other ids than were sampled. Instead the template renders a placeholder for the reply, and only the text after the
placeholder is tokenised.
"""

import logging
import threading
import uuid
from functools import cached_property
from typing import Any

from nemo_rl.data.chat.splicing import Splicer, surely_over
from nemo_rl.data.chat.templates import MARK, QUESTION, Template, result_as_text
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import Message
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


class TurnSeparator:
    """Tokenises the text between two replies under one chat template. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, kwargs: dict[str, Any] | None) -> None:
        self._template, self._splicer = Template(tokenizer, kwargs), Splicer(tokenizer)
        self._lock = threading.Lock()
        self._reply = uuid.uuid4().hex  # a mark that no observation can hold
        try:
            self._after_reply(QUESTION, 1)
        except Unusable as error:
            raise UserError(
                f"max_rollout_turns is above 1, and a second turn cannot be written: {': '.join(error.args)}; "
                "set the tokenizer's chat_template to a template that takes several turns"
            ) from error

    def between(self, so_far: list[int], observation: Message, replies: int, limit: int) -> list[int] | None:
        """Return the ids that close the assistant's turn, give the observation and prompt the next reply.

        `so_far` holds the conversation's ids up to the end of its newest reply, and `replies` counts its replies.
        Return None if more than `limit` ids are needed. Raise `Unusable` if the template refuses the observation.
        """
        if surely_over(len(observation["content"]), limit):
            return None
        content = self._splicer.escape(observation["content"])
        with self._lock:
            text = self._after_reply(self._as_message(observation | {"content": content}), replies)
            return self._splicer.encode(self._splicer.without_sampled_end(text, so_far), so_far, limit)

    def _as_message(self, observation: Message) -> Message:
        if observation["role"] != "tool":
            return {"role": "user", "content": observation["content"]}
        return observation if self._shows_results else result_as_text(observation)

    @cached_property
    def _shows_results(self) -> bool:
        """Whether the template renders a tool message after a plain-text reply. Some do only after a parsed call."""
        try:
            shown = MARK in self._after_reply({"role": "tool", "content": MARK}, 1)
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
