"""Chooses the engine that a recipe names."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.backends.builtin.generator import BuiltinGenerator
from nemo_rl.generation.interface import Generator

BACKENDS: dict[str, Callable[[PolicyConfig, WorkerGroup, PreTrainedTokenizerBase], Generator]] = {
    "builtin": BuiltinGenerator,
}


def build_generator(policy: PolicyConfig, workers: WorkerGroup, tokenizer: PreTrainedTokenizerBase) -> Generator:
    """The engine of `policy.generation.backend` on `workers`. It has no weights until `load_weights`."""
    name = policy.generation.backend
    return BACKENDS["builtin" if name == "auto" else name](policy, workers, tokenizer)
