"""Finds a token in the data for which the model has no embedding.

A tokenizer that is larger than its model is no mistake in itself. Gemma 3 1B's has an image token that text never uses.
"""

import itertools
from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.data.dataset import ROWS_TRIED, Dataset, evenly_spaced
from nemo_rl.data.examples import Dropped, Pair, Unusable
from nemo_rl.data.loading import Splits
from nemo_rl.data.sources import CHECKED_ROWS
from nemo_rl.models import quirks


def token_problems(data: Splits, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Iterator[str]:
    """Yield a problem for the first such token. Only some of the rows are tokenised, and those that may hold one."""
    if len(tokenizer) <= (size := quirks.setting(config, "vocab_size")):
        return
    added = [token.content for index, token in tokenizer.added_tokens_decoder.items() if index >= size]
    for dataset in (data.train, *data.validation.values()):
        for index in itertools.chain(evenly_spaced(len(dataset), ROWS_TRIED), _rows_with(dataset, added)):
            if isinstance(example := dataset.peek(index), Dropped):
                continue
            sequences = (example.chosen, example.rejected) if isinstance(example, Pair) else (example,)
            if (largest := max(max(sequence.token_ids, default=0) for sequence in sequences)) >= size:
                yield (
                    f"{example.source} has the token {tokenizer.decode([largest])!r}, whose id {largest} is outside "
                    f"the model's {size} embeddings; set policy.tokenizer.name to the model's own tokenizer, or save "
                    "the model after `resize_token_embeddings`"
                )
                return


def _rows_with(dataset: Dataset, texts: list[str]) -> Iterator[int]:
    """Yield the index of each row that holds one of `texts`. Reading a row is much faster than tokenising it."""
    start, texts = 0, [repr(text)[1:-1] for text in texts]
    for part in dataset.parts:
        for at in evenly_spaced(len(part.rows), CHECKED_ROWS) if texts else ():
            try:
                row = repr(part.source.read(int(part.rows[at])))
            except Unusable:
                continue
            if any(text in row for text in texts):
                yield start + at
        start += len(part)
