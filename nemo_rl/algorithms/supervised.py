"""The loop that SFT, DPO and reward modelling share: train on a fixed dataset, and validate on the loss."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import SupervisedConfig
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.metrics import Metrics, merge
from nemo_rl.objectives.interface import Loss
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer

type Prepare = Callable[[Sequence[Any]], Batch]
"""Builds a loss's batch from a step's examples."""


def samples_of(example: Conversation | Pair) -> tuple[Conversation, ...]:
    return (example.chosen, example.rejected) if isinstance(example, Pair) else (example,)


def batch_of(examples: Sequence[Conversation | Pair]) -> Batch:
    """Build a batch of conversations or preference pairs.

    A pair becomes two adjacent samples, the chosen one first. They are one unit, so that no micro-batch parts them, and
    one group, so that their prompt is computed once.
    """
    units = list(map(samples_of, examples))
    samples = [sample for unit in units for sample in unit]
    owners = [index for index, unit in enumerate(units) for _ in unit]
    ids, masks, images = [s.token_ids for s in samples], [s.loss_mask for s in samples], [s.images for s in samples]
    return Batch.from_lists(ids, masks, group=owners, unit=owners, images=images)


def fit(steps: Steps, policy: Trainer, loss: Loss, prepare: Prepare, val_name: str = "validation-default/loss") -> None:
    """Train on the batch that `prepare` makes of each step's examples, and validate with the same loss.

    `val_name` is the metric for the loss on the unnamed validation set, which NeMo-RL names differently for SFT.
    """
    cfg, (prefix, loss_name) = steps.recipe.loop, val_name.split("/")
    assert isinstance(cfg, SupervisedConfig)
    size = cfg.val_global_batch_size or steps.recipe.examples_per_step

    def validate(examples: list[Any], step: int) -> tuple[Metrics, list[Any]]:
        metrics = merge(policy.evaluate(prepare(part), loss) for part in batched(examples, size))
        return {loss_name if name == "loss" else name: value for name, value in metrics.items()}, []

    for step in steps.with_validation(validate, cfg.val_batches * size if cfg.val_batches > 0 else None, prefix):
        batch = prepare(step.examples)
        with step.timed("policy_training"):
            step.log(policy.train(batch, loss))
