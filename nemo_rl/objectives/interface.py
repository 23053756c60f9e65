"""What a loss asks of the model, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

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


type Head = TokenLogprobs | Values

type Denominator = Literal["tokens", "samples", "units"]


@dataclass(frozen=True)
class Sum:
    """A sum over part of a batch, and what the whole batch's sum is to be divided by."""

    total: Tensor
    per: Denominator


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

    def needs_gradient(self, batch: Batch) -> Tensor:
        """[samples] false where the gradient is known to be zero, so that the backward pass can be left out."""
        return torch.ones(len(batch), dtype=torch.bool)


def denominators(batch: Batch) -> dict[Denominator, int]:
    """Count the trained tokens, and the samples and units that have any."""
    trained = batch.per_sample(batch.mask.long())
    return {
        "tokens": int(trained.sum()),
        "samples": int((trained > 0).sum()),
        "units": len(batch.samples["unit"][trained > 0].unique()),
    }
