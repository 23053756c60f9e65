"""Aligns the tokens of two tokenizers by the text that they cover, for cross-tokenizer distillation.

Offsets are counted in bytes, because a token may hold only part of a character.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any

from nemo_rl.data.chat.templates import QUESTION, Template
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import common_length
from nemo_rl.errors import UserError

SPECIAL = b"\xff<"
"""The prefix of a special token's bytes. It is not valid UTF-8, so no ordinary text can match a special token."""
END = SPECIAL + b"end>"
"""The bytes given to every token that ends a text or a turn, so that these match whatever they are called."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_SPELLING = {256 + at: byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_WORD = re.compile(rb"[A-Za-z]+|.", re.DOTALL)


def token_bytes(tokenizer: Any) -> list[bytes]:
    """Return the bytes that each token stands for, indexed by id, for a byte-level BPE or SentencePiece tokenizer."""
    decoder = str(tokenizer.backend_tokenizer.decoder) if tokenizer.is_fast else ""
    if "ByteLevel" not in decoder and "▁" not in decoder:
        raise UserError(
            f"the tokenizer of {tokenizer.name_or_path} is neither byte-level BPE nor SentencePiece, so its tokens "
            "cannot be matched with another's; choose another model"
        )
    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for token, index in vocabulary.items():
        if index in added:
            pieces[index] = SPECIAL + token.encode() if added[index].special else token.replace("▁", " ").encode()
        elif "ByteLevel" in decoder:
            pieces[index] = token.translate(_SPELLING).encode("latin-1", "replace")
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            pieces[index] = bytes.fromhex(token[3:5])
        else:
            pieces[index] = token.replace("▁", " ").encode()
    ends, template = [tokenizer.eos_token], Template(tokenizer, None)
    with suppress(Unusable):
        turns = [QUESTION, {"role": "assistant", "content": "!"}]
        ends.append(template.last_special(template.render(turns, None)))
    for token in filter(vocabulary.__contains__, ends):
        pieces[vocabulary[token]] = END
    return pieces


def align(student: Sequence[bytes], teacher: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the (student index, teacher index) pairs of tokens that begin at the same place in the text, in order.

    The two texts may differ in places, because chat templates and normalisers do. Tokens in those places are left out.
    """
    ours, theirs = (
        {start: index for index, start in enumerate(accumulate(map(len, side[:-1]), initial=0)) if side and side[index]}
        for side in (student, teacher)
    )
    pairs = []
    for first, second, size in _matching_blocks(b"".join(student), b"".join(teacher)):
        for offset in range(size):
            i, j = ours.get(first + offset), theirs.get(second + offset)
            if i is not None and j is not None and offset + min(len(student[i]), len(teacher[j])) <= size:
                pairs.append((i, j))
    return pairs


def _matching_blocks(first: bytes, second: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield (start in `first`, start in `second`, length) for each stretch of bytes that the two texts share.

    Usually one text begins with the other, so that nothing is left to search after their common prefix.
    """
    same = common_length(first, second)
    yield 0, 0, same
    words = _WORD.findall(first, same), _WORD.findall(second, same)
    ours, theirs = (list(accumulate(map(len, side), initial=same)) for side in words)
    for i, j, size in SequenceMatcher(None, *words).get_matching_blocks():
        yield ours[i], theirs[j], ours[i + size] - ours[i]
