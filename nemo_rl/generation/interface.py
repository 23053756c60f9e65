"""The `Generator` protocol, through which rollouts sample from any engine, and its requests and results."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from nemo_rl.cluster.handle import Handle
from nemo_rl.errors import UserError

if TYPE_CHECKING:  # engines' environments import this module, and need not be able to import a trainer
    from nemo_rl.batch import Image
    from nemo_rl.training.interface import Weights

NOT_FINITE = (
    "the model gave non-finite logits in generation; its weights have diverged or overflow their precision, "
    "so lower the learning rate or set precision=float32"
)


class PromptTooLong(UserError):
    """A prompt fills the engine's length limit, which may be below the recipe's."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy, and reports log-probs at temperature 1 with no filter."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    """A prompt to be continued once for each seed. A sample's randomness depends on its seed alone.

    `drawn` is the result of an earlier request with this prompt and these seeds. Its samples that a lower
    `max_new_tokens` cut off are continued, up to this one's in all, and the others are returned as they are.
    With `stored`, its result is `StoredCompletions` rather than a list.
    """

    prompt: Sequence[int]
    seeds: Sequence[int]
    max_new_tokens: int
    images: tuple["Image", ...] = ()
    drawn: Sequence["Completion"] = ()
    stored: bool = False


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, a final stop token included, with each one's log-prob as it was drawn."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class StoredCompletions(Sequence[Completion]):
    """A request's completions, whose tokens stay in the object store until someone reads them."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.lengths = [len(own.token_ids) for own in completions]
        self.finish_reasons: list[Literal["stop", "length"]] = [own.finish_reason for own in completions]
        arrays = [(np.array(own.token_ids, np.int32), np.array(own.logprobs, np.float32)) for own in completions]
        self._handle = Handle.of(arrays, lasting=True)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Completion]:
        for (ids, logprobs), reason in zip(self._handle(), self.finish_reasons, strict=True):
            yield Completion(ids.tolist(), logprobs.tolist(), reason)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def endings(completions: Sequence[Completion]) -> list[tuple[int, str]]:
    """Return each completion's length and finish reason, without fetching stored tokens."""
    if isinstance(completions, StoredCompletions):
        return list(zip(completions.lengths, completions.finish_reasons, strict=True))
    return [(len(own.token_ids), own.finish_reason) for own in completions]


type OnResult = Callable[[int, Sequence[Completion]], None]
"""Is given a request's index and its completions as soon as they are all there. It must not call the generator."""


@dataclass(frozen=True)
class QueuedRequest:
    """A request on its way to a worker. Those of one `generate` or `submit` have the same `call`."""

    number: int
    call: int
    request: Request
    sampling: Sampling


class Generator(Protocol):
    """The driver's client for an engine. Stop tokens and strings come from the recipe. Any thread may call it."""

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Completion]]:
        """Return at once, with a future of one completion for each seed. The request joins those under way."""
        ...

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_result: OnResult | None = None
    ) -> list[list[Completion]]:
        """Block, and return one completion for each seed of each request. Calls that overlap share the engine."""
        ...

    def load_weights(self, weights: "Weights") -> None:
        """Generate from these weights from now on, samples under way included. It must precede the first `generate`."""
        ...

    def sleep(self) -> bool:
        """Give the devices back to a trainer that shares them. No request may be under way. Returns whether that has
        dropped the weights, until `load_weights`."""
        ...

    def save(self, folder: Path) -> None:
        """Write what a resumed run's engine needs to behave like this one: the sizes that it chose for itself."""
        ...

    def load(self, folder: Path) -> None:
        """Read that, before the first `load_weights`."""
        ...

    def close(self) -> None: ...
