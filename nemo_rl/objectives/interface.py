"""The interface between losses and the trainer: a head says what to compute, and a loss returns sums over it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor

from nemo_rl.batch import Batch


@dataclass(frozen=True)
class TokenLogprobs:
    """A head that outputs each trained token's log-prob in fp32, and 0 for the other tokens.

    `logprobs` is computed with the sampler's temperature, top-k and top-p, where the token itself is never filtered
    out. `unfiltered_logprobs` uses the temperature alone, and so does `entropy`, which is computed only on request.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    entropy: bool = False


@dataclass(frozen=True)
class Values:
    """A head that outputs `values`: a scalar from each trained token's own hidden state, and 0 for other tokens.

    With `before`, it is read from the state in which the token was sampled, which is that of the token's parent.
    """

    before: bool = False


class Prediction(Protocol):
    """The model's next-token distributions at n positions, in fp32. It hides how the vocabulary is sharded."""

    def likeliest(self, k: int, below: int) -> Tensor:
        """Return the [n, k] likeliest token ids among those less than `below`."""
        ...

    def logprobs(self, ids: Tensor, temperature: float) -> Tensor:
        """Return the [n, k] log-probs of [n, k] token ids."""
        ...

    def class_logprobs(self, classes: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """Return the [n, k + 1] log-probs of the [n, k] distinct classes `wanted` and, last, of all other tokens.

        `classes` gives each token's class. Class 0, which includes the tokens past the end of `classes`, always counts
        among the others. Keep `classes` in host memory, so that the host does not wait for the device.
        """
        ...

    def entropy(self, temperature: float) -> Tensor:
        """Return the [n] entropies."""
        ...


class DistributionHead(ABC):
    """The base class of a head that computes its outputs from each trained token's whole next-token distribution.

    The outputs are [tokens] scalars, unless the head `stays_sharded`.
    """

    stays_sharded: ClassVar[bool] = False
    """If true, the outputs may have any shape but no gradient, and are for `Trainer.infer_sharded`."""

    plans_on_host: ClassVar[bool] = False
    """If true, `at` gets its arguments in host memory, where it can read them without waiting for the device."""

    def at(self, batch: Batch, tokens: Tensor) -> Self:
        """Return the head specialised to `tokens`, the indices of the micro-batch's tokens that this rank predicts."""
        return self

    @abstractmethod
    def read(self, prediction: Prediction, targets: Tensor, rows: slice) -> dict[str, Tensor]:
        """Compute the outputs for the chunk `rows` of those tokens, whose ids are `targets`."""


type Head = TokenLogprobs | Values | DistributionHead

type Denominator = Literal["tokens", "samples", "units", "chosen_tokens", "desirable", "undesirable"]
"""Every loss has the first three. The others are in the `counts` of the losses that use them."""


@dataclass(frozen=True)
class Sum:
    """A sum over part of a batch. `per` names the count of the whole batch by which the trainer divides it."""

    total: Tensor
    per: Denominator

    @classmethod
    def over_tokens(cls, values: Tensor, batch: Batch) -> Self:
        """Sum [tokens] values over the trained tokens, so that the trainer reports their mean."""
        return cls(values.float().where(batch.mask, 0).sum(), "tokens")


@dataclass(frozen=True)
class LossOutput:
    """The terms that add up to the loss, and other sums to log."""

    terms: list[Sum]
    metrics: dict[str, Sum] = field(default_factory=dict)


class Loss(ABC):
    """The base class of a loss on a head's outputs. It returns sums, so that splitting the batch cannot change it."""

    head: Head

    @abstractmethod
    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        """Compute the sums for one micro-batch, which never splits a pair. `outputs` has the head's [tokens] fields."""

    def check(self, batch: Batch) -> None:  # noqa: B027
        """Raise if the loss cannot take this batch. It runs on the driver, where reading values costs no wait."""

    def counts(self, batch: Batch) -> dict[Denominator, int]:
        """Count what the sums are divided by, over a whole batch."""
        return denominators(batch)

    def needs_gradient(self, batch: Batch) -> Tensor:
        """Return a [samples] mask that is false where the gradient is known to be zero, to skip the backward pass."""
        return torch.ones(len(batch), dtype=torch.bool)


def denominators(batch: Batch) -> dict[Denominator, int]:
    """Count the trained tokens, and the samples and units that have any."""
    trained = batch.trained
    return {
        "tokens": int(trained.sum()),
        "samples": int((trained > 0).sum()),
        "units": len(batch.samples["unit"][trained > 0].unique()),
    }
