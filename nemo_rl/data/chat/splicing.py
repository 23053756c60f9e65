"""Tokenises a template's text so that it can follow ids that were sampled, and keeps messages' special tokens text."""

import itertools
import re
import uuid
from collections.abc import Sequence
from typing import Any

from nemo_rl.data.chat.conversations import CHARACTERS_PER_TOKEN
from nemo_rl.data.chat.tokenizer import Tokenizer, special_tokens


def surely_over(characters: int, limit: int) -> bool:
    """Whether a text of this length is taken to have more than `limit` tokens, without being tokenised."""
    return characters > CHARACTERS_PER_TOKEN * (limit + 256)


class Splicer:
    """Escapes messages before they are rendered, and tokenises what has been rendered from them.

    A tool may echo anything. `escape` puts a mark inside each special token, and `encode` cuts the text at the marks,
    so that no message can forge a turn.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._cut = tokenizer, uuid.uuid4().hex
        self._added = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
        self.special = re.compile("|".join(map(re.escape, special_tokens(tokenizer))) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Return a copy of a text, or of nested lists and mappings, in which the special tokens are marked."""
        if isinstance(value, str):
            text = value if value.isascii() else value.encode(errors="replace").decode()  # for half a character
            return self.special.sub(lambda found: found[0][0] + self._cut + found[0][1:], text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def unescape(self, text: str) -> str:
        return text.replace(self._cut, "")

    def encode(self, text: str, so_far: Sequence[int], limit: int) -> list[int] | None:
        """Return the ids of `text` where it follows the ids `so_far`, or None if there are more than `limit`."""
        ids: list[int] = []
        for index, piece in enumerate(text.split(self._cut)):
            if surely_over(len(piece), limit - len(ids)):
                return None
            if index or so_far:
                ids += self._encode_after("" if index else self._added.get(so_far[-1], ""), piece)
            else:
                ids += self._encode(piece)
            if len(ids) > limit:
                return None
        return ids

    def without_sampled_end(self, text: str, so_far: Sequence[int]) -> str:
        """Remove from `text` the end-of-turn tokens that the model has sampled itself. Command R7B has two."""
        closing = ""
        for token in itertools.takewhile(self._added.__contains__, reversed(so_far)):
            closing = self._added[token] + closing
            if text.lstrip().startswith(closing):
                return text.lstrip().removeprefix(closing)
        return text

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Tokenise `text` as it would be after `before`. On its own, SentencePiece would prefix it with a space."""
        for anchor in filter(None, (before, "\n", "0")):
            known, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
