"""What a loss asks of the model, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor

from nemo_rl.batch import Batch


@dataclass(frozen=True)
class TokenLogprobs:
    """A head: each trained token's log-prob, in fp32, and 0 for the other tokens.

    `logprobs` is taken under the sampler's temperature, top-k and top-p, with the token itself always kept.
    `unfiltered_logprobs` is taken under the temperature alone, and so is `entropy`, if it is asked for.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    entropy: bool = False


@dataclass(frozen=True)
class Values:
    """A head: `values` holds a scalar read from each trained token's own hidden state, and 0 for the other tokens."""


class Prediction(Protocol):
    """The model's distributions over the next token at n positions, in fp32, however the vocabulary is sharded."""

    def likeliest(self, k: int, below: int) -> Tensor:
        """[n, k] the likeliest ids under `below`."""
        ...

    def logprobs(self, ids: Tensor, temperature: float) -> Tensor:
        """[n, k] for [n, k] ids."""
        ...

    def class_logprobs(self, classes: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """[n, k + 1] for [n, k] distinct classes and, last, for all other tokens. `classes` has each token's.

        Class 0, to which tokens past the end of `classes` belong too, is always among the others. Keep `classes` in
        host memory, so that the host does not wait for the device.
        """
        ...

    def entropy(self, temperature: float) -> Tensor:
        """[n]"""
        ...


class Reader(ABC):
    """A head that computes what it likes from the prediction of each trained token: [tokens] scalars, as a rule."""

    stays_sharded: ClassVar[bool] = False
    """If true, the outputs may have any shape but no gradient, and are for `Trainer.hold`."""

    plans_on_host: ClassVar[bool] = False
    """If true, `at` gets its arguments in host memory, where it can read them without waiting for the device."""

    def at(self, batch: Batch, tokens: Tensor) -> Self:
        """The head for those of a micro-batch's tokens that this rank predicts."""
        return self

    @abstractmethod
    def read(self, prediction: Prediction, targets: Tensor, rows: slice) -> dict[str, Tensor]:
        """The outputs for some `rows` of those tokens, whose ids are `targets`."""


type Head = TokenLogprobs | Values | Reader

type Denominator = Literal["tokens", "samples", "units"]


@dataclass(frozen=True)
class Sum:
    """A sum over part of a batch, and what the whole batch's sum is to be divided by."""

    total: Tensor
    per: Denominator

    @classmethod
    def over_tokens(cls, values: Tensor, batch: Batch) -> Self:
        """Of [tokens] values, for their mean over the trained ones."""
        return cls(values.float().where(batch.mask, 0).sum(), "tokens")


@dataclass(frozen=True)
class LossOutput:
    """The terms that add up to the loss, and other sums to log."""

    terms: list[Sum]
    metrics: dict[str, Sum] = field(default_factory=dict)


class Loss(ABC):
    """A loss on a head's outputs. It returns sums, so that no split of the batch can change its value."""

    head: Head

    @abstractmethod
    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        """Sum over `batch`, which is any set of whole units. `outputs` holds the head's [tokens] fields."""

    def check(self, batch: Batch) -> None:  # noqa: B027
        """Raise if the loss cannot take this batch. It runs on the driver, where reading values costs no wait."""

    def needs_gradient(self, batch: Batch) -> Tensor:
        """[samples] false where the gradient is known to be zero, so that the backward pass can be left out."""
        return torch.ones(len(batch), dtype=torch.bool)


def denominators(batch: Batch) -> dict[Denominator, int]:
    """Count the trained tokens, and the samples and units that have any."""
    trained = batch.trained
    return {
        "tokens": int(trained.sum()),
        "samples": int((trained > 0).sum()),
        "units": len(batch.samples["unit"][trained > 0].unique()),
    }
