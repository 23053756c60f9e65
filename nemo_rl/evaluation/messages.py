"""Rewrites `policy.*` keys in messages as the keys of an eval recipe, which has no `policy` section.

The model loader, the tokenizer and the engines are shared with training, and name a training recipe's keys.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.config.tree import KEY_START

_RENAMED = {
    rf"{KEY_START}policy\.(?=generation\.|tokenizer\.)": "",
    rf"{KEY_START}policy\.(?=model_name|is_vlm|precision|max_total_sequence_length)": "generation.",
}


def own_keys(message: str) -> str:
    """Return a message with a training recipe's keys replaced by an eval recipe's."""
    for pattern, replacement in _RENAMED.items():
        message = re.sub(pattern, replacement, message)
    return message


@contextmanager
def notices_in_own_keys() -> Iterator[None]:
    """Apply `own_keys` to everything that the package logs inside the block."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = own_keys(record.getMessage()), ()
        return True

    handlers = list(logging.getLogger("nemo_rl").handlers)  # a logger's own filters miss its children's records
    for handler in handlers:
        handler.addFilter(rename)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(rename)
