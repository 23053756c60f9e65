"""PPO's value loss (Schulman et al., 2017), with the clipping of its reference implementation."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, Values


def states(batch: Batch, **fields: Tensor) -> Batch:
    """Build the value model's batch, by shifting the loss mask and the [tokens] `fields` one token earlier.

    The state in which a token was sampled ends at the token before it, so that is where its value is read.
    """
    earlier = {name: values.roll(-1) for name, values in {"token_loss_mask": batch.mask, **fields}.items()}
    return Batch(batch.lengths, {"token_ids": batch.tokens["token_ids"], **earlier}, dict(batch.samples))


def token_values(values: Tensor) -> Tensor:
    """Undo the shift of `states`, so that each token gets the value of the state in which it was sampled."""
    return values.roll(1)


class ValueLoss(Loss):
    """The clipped squared error of a value model. Its batch comes from `states`, with `returns` and `prev_values`."""

    head = Values()

    def __init__(self, config: ValueLossConfig) -> None:
        self.config = config

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        values, returns, previous = (
            tensor.float().where(batch.mask, 0)
            for tensor in (outputs["values"], batch.tokens["returns"], batch.tokens["prev_values"])
        )
        error = (values - returns).square()
        if bound := self.config.cliprange:
            error = torch.maximum(error, (values.clamp(previous - bound, previous + bound) - returns).square())
        metrics = {"values_mean": Sum(values.detach().sum(), "tokens"), "returns_mean": Sum(returns.sum(), "tokens")}
        return LossOutput([Sum(self.config.scale * error.sum() / 2, "tokens")], metrics)
