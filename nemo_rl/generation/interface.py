"""The Generator as rollouts see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nemo_rl.training.interface import Weights


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy, and reports log-probs at temperature 1 with no filter."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    """A prompt to be continued once for each seed. A sample's randomness depends on its seed alone."""

    prompt: Sequence[int]
    seeds: Sequence[int]
    max_new_tokens: int


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, a final stop token included, with each one's log-prob as it was drawn."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class Generator(Protocol):
    """An engine. Stop tokens and strings come from the recipe that it was built with."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, one completion for each seed."""
        ...

    def load_weights(self, weights: Weights) -> None:
        """Generate from these weights from now on. It must be called before the first `generate`."""
        ...
