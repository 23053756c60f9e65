"""Checks a recipe's data files and describes its datasets, for `nemo-rl check`."""

import itertools
from collections import Counter
from functools import partial

import numpy as np

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.dataset import Dataset, evenly_spaced
from nemo_rl.data.examples import Conversation, Dropped, Example, Pair, Prompt
from nemo_rl.data.formats.prompt_files import PromptFiles
from nemo_rl.data.origins import Origin
from nemo_rl.errors import UserError, one_line, shortened

SHOWN_CHARACTERS = 400


def missing_files(data: DataConfig) -> list[str]:
    """List every problem with the names and paths under `data`, without reading rows or contacting the Hub."""
    problems = [] if data.datasets("train") else ["data.train is an empty list; give at least one dataset"]
    for key, config in (data.datasets("train") | data.datasets("validation")).items():
        one_file_each = [config.model_copy(update={other: None}) for other in ("system_prompt_file", "prompt_file")]
        origin = partial(Origin, validating=key not in data.datasets("train"))
        for attempt, settings in [(origin, config), *((PromptFiles, settings) for settings in one_file_each)]:
            try:
                attempt(settings, key)
            except UserError as error:
                problems.append(str(error))
    return problems


def describe(dataset: Dataset, tokenizer: Tokenizer, *, samples: int = 2, rows: int = 1000) -> list[str]:
    """Return lines that show the first `samples` examples as the model sees them, followed by statistics.

    The lengths, and the counts of truncated and dropped rows, are taken over at most `rows` evenly spaced rows.
    """
    seen = [dataset.peek(index) for index in evenly_spaced(len(dataset), rows)]
    kept = [example for example in seen if not isinstance(example, Dropped)]
    lines = [dataset.description]
    first = map(dataset.peek, itertools.islice(dataset.interleaved(), rows))
    for example in itertools.islice((example for example in first if not isinstance(example, Dropped)), samples):
        lines += _show(example, tokenizer)

    scope = f"all {len(seen):,} rows" if len(seen) == len(dataset) else f"{len(seen):,} evenly spaced rows"
    if sequences := [sequence for example in kept for sequence in _sequences(example) if sequence.token_ids]:
        lines.append(f"Tokens, over {scope}: {_quantiles([len(sequence.token_ids) for sequence in sequences])}")
    if trained := [sum(sequence.loss_mask) for sequence in sequences if isinstance(sequence, Conversation)]:
        lines.append(f"Trained tokens: {_quantiles(trained)}")
    cut = sum(getattr(example, "cut", False) for example in kept)
    lines.append(f"Of {scope}, {cut:,} cut and {len(seen) - len(kept):,} dropped")
    dropped = [example for example in seen if isinstance(example, Dropped)]
    for reason, count in Counter(example.reason for example in dropped).most_common():
        lines.append(f"  {count:,} like {next(example for example in dropped if example.reason == reason)}")
    return lines


def _sequences(example: Example) -> list[Prompt | Conversation]:
    return [example.chosen, example.rejected] if isinstance(example, Pair) else [example]


def _quantiles(lengths: list[int]) -> str:
    values = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf")
    return ", ".join(f"{name} {value:,}" for name, value in zip(("min", "median", "95%", "max"), values, strict=True))


def _show(example: Example, tokenizer: Tokenizer) -> list[str]:
    def decode(ids: list[int]) -> str:
        return one_line(str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)), SHOWN_CHARACTERS)

    def marked(conversation: Conversation) -> str:
        runs = itertools.groupby(zip(conversation.token_ids, conversation.loss_mask, strict=True), lambda pair: pair[1])
        return "".join(("⟦{}⟧" if trained else "{}").format(decode([id for id, _ in run])) for trained, run in runs)

    if isinstance(example, Prompt) and not example.token_ids:
        return [f"{example.source} (env {example.env_name}):", f"  {one_line(repr(example.columns), SHOWN_CHARACTERS)}"]
    if isinstance(example, Prompt):
        truth = example.columns.get("ground_truth")
        answer = "no answer" if truth is None else f"answer {shortened(repr(truth), SHOWN_CHARACTERS)}"
        return [f"{example.source} (env {example.env_name}, {answer}):", f"  {decode(example.token_ids)}"]
    title = f"{example.source} (trained tokens in ⟦ ⟧{', cut' if example.cut else ''}):"
    if isinstance(example, Pair):
        lines = [title, f"  chosen:   {marked(example.chosen)}", f"  rejected: {marked(example.rejected)}"]
        labels = ["harmless" if safe else "harmful" for safe in example.safe]
    else:
        lines, labels = [title, f"  {marked(example)}"], ["right" if label else "wrong" for label in example.labels]
    return lines + [f"  labels:   {', '.join(labels)}"] * bool(labels)
