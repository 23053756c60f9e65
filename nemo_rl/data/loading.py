"""Builds the training and validation sets of a recipe."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data import held_out, notices
from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS, Tokenizer, special_tokens
from nemo_rl.data.dataset import Dataset, DatasetPart
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.examples import Kind
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


type Unanswered = list[tuple[str, str, str]]
"""For each dataset that has a prompt with no answer: its key, its environment and the first such `file:line`."""


@dataclass
class Splits:
    """A recipe's training set, its validation sets by name, and the names of the environments that score them."""

    train: Dataset
    validation: dict[str, Dataset]
    env_names: set[str]
    unanswered: Unanswered

    @property
    def sources(self) -> list[Source]:
        datasets = self.train, *self.validation.values()
        return list(dict.fromkeys(part.source for dataset in datasets for part in dataset.parts))


class DataErrors(UserError):
    """The errors of several datasets, raised together."""

    def __init__(self, errors: list[UserError]) -> None:
        super().__init__(errors)
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def load_data(
    data: DataConfig,
    policy: PolicyConfig,
    tokenizer: Tokenizer,
    kind: Kind,
    *,
    seed: int,
    only_last_turn: bool = False,
    own_rewards: Mapping[str, list[str]] = MappingProxyType({}),
    split_by_prompt: bool = True,
    split_documents: bool = True,
) -> Splits:
    """Open and check every dataset under `data`, and raise the problems of all of them together.

    `seed` chooses the rows that are held out for validation, and `split_by_prompt` keeps a prompt's rows together.
    `own_rewards` is as in `Source`. Without `split_documents`, plain text that is too long is cut.
    """
    if not data.datasets("train"):
        raise UserError("data.train is an empty list; give at least one dataset")
    for notice in notices.data_section_warnings(data, kind):
        logger.warning(notice)
    train: list[DatasetPart] = []
    validation: dict[str, list[DatasetPart]] = {}
    errors: dict[str, UserError] = {}
    envs: dict[str, str] = {}
    # Without a template, the rows have to spell out the special tokens themselves.
    special = [] if tokenizer.chat_template == JOIN_CONTENTS else special_tokens(tokenizer)
    open_source = partial(Source, kind=kind, own_rewards=own_rewards, images=policy.is_vlm)
    validates = bool(data.datasets("validation")) or any(
        c.split_validation_size for c in data.datasets("train").values()
    )
    encoder = Encoder(data, policy, tokenizer, kind, only_last_turn)

    def split_text(source: Source) -> None:
        if source.has_text and split_documents:
            encoder.documents.split(source)

    for key, config in data.datasets("train").items():
        envs[key] = config.env_name or "math"
        with _collected(errors):
            source = open_source(config, key)
            envs[key] = source.env_name
            source.check(
                special, hash_prompts=validates, every_row=split_by_prompt and bool(config.split_validation_size)
            )
            split_text(source)
            own_seed = seed if config.seed is None else config.seed
            kept, held = held_out.split(source, config, own_seed, by_prompt=split_by_prompt)
            train.append(DatasetPart(source, kept, config.repeat))
            if len(held):
                validation.setdefault(config.name, []).append(DatasetPart(source, held))
    env, *other_envs = set(envs.values())
    for key, config in data.datasets("validation").items():
        with _collected(errors):
            source = open_source(config, key, validating=True, default_env="math" if other_envs else env)
            if kind == "prompt" and other_envs and not source.has_own_env:
                logger.warning(f"The training sets' environments differ, so `math` scores {key}; set {key}.env_name")
            if shared := [part.source.key for part in train if part.source.places & source.places]:
                logger.warning(
                    f"{key} and {shared[0]} both read {source.label}, so validation scores rows that are trained on; "
                    f"give it other data, or hold rows out with {shared[0]}.split_validation_size"
                )
            source.check(special, hash_prompts=True)
            split_text(source)
            validation.setdefault(config.name, []).append(DatasetPart(source, range(len(source)), config.repeat))
    for notice in held_out.overlaps(train, [part for parts in validation.values() for part in parts]):
        logger.warning(notice)

    def dataset(title: str, parts: list[DatasetPart]) -> Dataset:
        built = Dataset(parts, encoder.encode)
        if parts:
            logger.info(f"{title}: {built.description}")
        with _collected(errors):
            built.require_usable()
        return built

    sources = dict.fromkeys(part.source for parts in (train, *validation.values()) for part in parts)
    splits = Splits(
        dataset("Training data", train),
        {name: dataset(f"Validation data ({name})", parts) for name, parts in validation.items()},
        {source.env_name for source in sources},
        [(source.key, source.env_name, source.unanswered) for source in sources if source.unanswered],
    )
    if found := list(errors.values()):
        raise found[0] if len(found) == 1 else DataErrors(found)
    return splits


@contextmanager
def _collected(errors: dict[str, UserError]) -> Iterator[None]:
    """Record a dataset's error and go on, so that the other datasets' errors are reported with it."""
    try:
        yield
    except UserError as error:
        errors.setdefault(str(error), error)
