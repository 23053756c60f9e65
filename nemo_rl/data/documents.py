"""Tokenises plain text, and splits a long document into pieces so that every token of it is trained on once."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from typing import IO, Any

import numpy as np

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.examples import Conversation, Unusable
from nemo_rl.data.readers.text import temporary
from nemo_rl.data.sources import Source

# A tokenizer takes some hundred times a text's size in memory, so a very long one is given to it in blocks of lines.
_BLOCK = re.compile(r".{1,1000000}\Z|.{500000,1000000}\n(?=\S)|.{1,1000000}", re.DOTALL)
_ID = np.dtype(np.int32)


class Documents:
    """Makes examples of at most `limit` tokens from the rows that are plain text.

    A document starts with BOS as its tokenizer does, and ends with EOS, unless the `data` section says otherwise. Each
    later piece of a long one starts with BOS too or, if there is none, with the last token of the piece before.
    """

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        add_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] if data.add_bos is None else data.add_bos
        self._bos: Any = tokenizer.bos_token_id if add_bos else None
        self._eos = tokenizer.eos_token_id if data.add_eos is not False else None
        self._file: IO[bytes] | None = None
        self._long: dict[tuple[Source, int], tuple[int, int]] = {}
        """For a source's row that is split, where its ids start in the file, in bytes, and how many they are."""

    def split(self, source: Source) -> None:
        """Tokenise each document that may be too long, and make its pieces rows of `source`."""
        pieces = np.ones(len(source), np.int64)
        for group in batched(self._may_be_long(source), 64):
            for (row, _), ids in zip(group, self._tokenise([text for _, text in group]), strict=True):
                if len(ids) > self._limit > 1:
                    self._file = self._file or temporary()
                    self._long[source, row] = self._file.tell(), len(ids)
                    self._file.write(ids.tobytes())
                    self._file.flush()
                    pieces[row] = -(-(len(ids) - 1) // (self._limit - 1))
        source.split(pieces)

    def piece(self, source: Source, index: int) -> Conversation | None:
        """Return a row of `source` if it is a piece of a document that was split."""
        row, number = source.piece(index)
        if not (self._file and (found := self._long.get((source, row)))):
            return None
        start = number * (self._limit - 1)
        size, offset = min(self._limit, found[1] - start) * _ID.itemsize, found[0] + start * _ID.itemsize
        ids = np.frombuffer(os.pread(self._file.fileno(), size, offset), _ID).tolist()
        return self._example(ids if self._bos is None else [self._bos, *ids[1:]], source.where(index))

    def whole(self, text: str, where: str) -> Conversation:
        """Tokenise a document that was not split, and cut it if it is too long."""
        return self._example(self._tokenise([text])[0].tolist(), where)

    def _example(self, ids: list[int], where: str) -> Conversation:
        if len(kept := ids[: self._limit]) < 2:
            raise Unusable("the text has one token, which nothing predicts")
        return Conversation(kept, [False] + [True] * (len(kept) - 1), where, len(ids) > self._limit)

    def _may_be_long(self, source: Source) -> Iterator[tuple[int, str]]:
        for row in range(len(source)):
            with suppress(Unusable):
                # A token has at least a byte, apart from BOS, EOS and a leading space.
                if (text := source.read(row)[0].text) and len(text.encode()) + 3 > self._limit:
                    yield row, text

    def _tokenise(self, texts: list[str]) -> list[np.ndarray]:
        blocks = [(number, block) for number, text in enumerate(texts) for block in _BLOCK.findall(text)]
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        for group in batched(blocks, 64 if len(blocks) == len(texts) else 4):
            encoded = self._tokenizer([block for _, block in group], add_special_tokens=False, verbose=False)
            for (number, _), ids in zip(group, encoded["input_ids"], strict=True):  # pyright: ignore[reportArgumentType]
                parts[number].append(np.array(ids, _ID))
        return [self._delimited(np.concatenate(own)) for own in parts]

    def _delimited(self, ids: np.ndarray) -> np.ndarray:
        """Add BOS and EOS, unless the text spells them out."""
        before = [self._bos] * (self._bos not in (None, *ids[:1].tolist()))
        after = [self._eos] * (self._eos not in (None, *ids[-1:].tolist()))
        return np.concatenate([np.array(before, _ID), ids, np.array(after, _ID)])
