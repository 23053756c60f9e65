"""PPO's value loss (Schulman et al., 2017), with the clipping of its reference implementation."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, Values


def value_batch(batch: Batch, **fields: Tensor) -> Batch:
    """Build the value model's batch, which has the policy's tokens and the [tokens] `fields`."""
    kept = {name: batch.tokens[name] for name in ("token_ids", "token_loss_mask")}
    return Batch(batch.lengths, kept | (batch.tree_fields() if batch.has_trees else {}) | fields, dict(batch.samples))


class ValueLoss(Loss):
    """The clipped squared error of a value model. Its batch has `returns` and `prev_values`."""

    head = Values(before=True)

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
