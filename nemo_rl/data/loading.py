"""Builds the training and validation sets of a recipe."""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.dataset import Dataset, Part
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.examples import Kind
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass
class Splits:
    train: Dataset
    validation: dict[str, Dataset]
    env_names: set[str]


def load_data(
    data: DataConfig,
    policy: PolicyConfig,
    tokenizer: "PreTrainedTokenizerBase",
    kind: Kind,
    *,
    seed: int,
    only_last_turn: bool = False,
) -> Splits:
    train: list[Part] = []
    validation: dict[str, list[Part]] = {}
    if not data.datasets("train"):
        raise UserError("data.train is an empty list; give at least one dataset")
    for key, config in data.datasets("train").items():
        source = _checked(config, key, kind)
        kept, held_out = _split(len(source), config, key, seed if config.seed is None else config.seed)
        train.append(Part(source, kept, config.repeat))
        if len(held_out):
            validation.setdefault(config.name, []).append(Part(source, held_out))
    for key, config in data.datasets("validation").items():
        source = _checked(config, key, kind)
        validation.setdefault(config.name, []).append(Part(source, range(len(source)), config.repeat))

    encoder = Encoder(data, policy, tokenizer, kind, only_last_turn)

    def dataset(title: str, parts: list[Part]) -> Dataset:
        built = Dataset(parts, encoder.encode)
        logger.info(f"{title}: {built.description}")
        built.require_usable()
        return built

    return Splits(
        dataset("Training data", train),
        {name: dataset(f"Validation data ({name})", parts) for name, parts in validation.items()},
        {part.source.env_name for parts in (train, *validation.values()) for part in parts},
    )


def _checked(config: DatasetConfig, key: str, kind: Kind) -> Source:
    source = Source(config, key, kind)
    source.check()
    return source


def _split(size: int, config: DatasetConfig, key: str, seed: int) -> tuple[range | np.ndarray, range | np.ndarray]:
    """The rows to train on, in the file's order, and those held out, in a random one so that any first few are fair."""
    wanted = config.split_validation_size
    if not wanted:
        return range(size), range(0)
    count = int(wanted) if wanted >= 1 else math.ceil(round(wanted * size, 6))
    if count >= size:
        raise UserError(
            f"{key}.split_validation_size={wanted:g} leaves none of the {size:,} rows to train on; lower it"
        )
    held_out = np.random.default_rng(seed % 2**64).choice(size, count, replace=False)
    return np.delete(np.arange(size, dtype=np.uint32), held_out), held_out
