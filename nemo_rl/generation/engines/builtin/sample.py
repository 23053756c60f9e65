"""A job in progress."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from nemo_rl.batch import Image
from nemo_rl.generation.engine import Job, Output, Picture
from nemo_rl.models.vision import ImageInputs


@dataclass(frozen=True)
class LocalPicture(Picture):
    """A picture for an engine in the worker's own process. Its `pixels` are empty, and are made when they are read."""

    image: Image


@dataclass(frozen=True, eq=False)
class Rules:
    """The settings of a job that decide which operators a step runs. Equal rules are the same object."""

    top_k: int | None
    top_p: float
    stop_token_ids: tuple[int, ...]
    banned: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(job: Job) -> "Rules":
        filters = (job.sampling.top_k, job.sampling.top_p) if job.sampling.temperature else (None, 1.0)
        return _interned(*filters, tuple(job.stop_token_ids), tuple(map(tuple, job.banned)))


_interned = lru_cache(256)(Rules)


class Sample:
    """A job's prompt and the tokens that have been drawn for it, and where the cache holds them.

    Attributes:
        tokens: the prompt, then the tokens drawn.
        start: the index in `tokens` at which the completion begins, counting what earlier jobs drew of it.
        cached: how many of `tokens` have their keys and values in the cache.
        pages: its pages in order, for each group of layers. The list is empty while it holds none.
        hashes: of the weights' version, and then of that and all tokens up to the end of each full page.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.rules = job, Rules.of(job)
        self.tokens, self.start = list(job.prompt), len(job.prompt) - job.drawn
        self.images = tuple(picture.image for picture in job.pictures if isinstance(picture, LocalPicture))
        self.logprobs: list[float] = []
        self.done = False
        self.cached = 0
        self.pages: list[list[int]] = []
        self.hashes: list[bytes] = []
        self._reported = 0

    @property
    def drawn(self) -> int:
        return len(self.logprobs)

    @property
    def length(self) -> int:
        """The completion's tokens so far, with those of earlier jobs."""
        return len(self.tokens) - self.start

    @property
    def remaining(self) -> int:
        """The most tokens that are still to be drawn."""
        return self.job.max_new_tokens - self.drawn

    @property
    def position_lag(self) -> int:
        """By how much a new token's rotary position is less than its index, because of the images before it."""
        return sum(image.position_lag for image in self.images)

    def has_context_of(self, other: "Sample") -> bool:
        """Whether the model would compute the same for both."""
        return (self.job.version, self.images, self.tokens) == (other.job.version, other.images, other.tokens)

    def extend(self, tokens: list[int], logprobs: list[float]) -> None:
        """Add tokens, of which only the last may end the sample. One without a finite log-prob ends it too."""
        self.tokens += tokens
        self.logprobs += logprobs
        self.done = not self.remaining or tokens[-1] in self.job.stop_token_ids or not math.isfinite(logprobs[-1])

    def output(self) -> Output:
        """The tokens drawn since the last call."""
        first, self._reported = self._reported, self.drawn
        return Output(self.job.id, self.tokens[len(self.job.prompt) + first :], self.logprobs[first:], self.done)


def image_inputs_of(samples: Sequence[Sample], spans: Sequence[range], device: torch.device) -> ImageInputs | None:
    """The images of a forward pass that reads a span of each sample's tokens, if the samples have any."""
    if not any(sample.images for sample in samples):
        return None
    ids = torch.tensor([token for sample in samples for token in sample.tokens], device=device)
    offsets: Sequence[Tensor] = torch.arange(len(ids), device=device).split([len(s.tokens) for s in samples])
    read = torch.cat([own[span.start : span.stop] for own, span in zip(offsets, spans, strict=True)])
    return ImageInputs(ids, zip((sample.images for sample in samples), offsets, strict=True), read)
