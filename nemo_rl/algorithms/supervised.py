"""The loop of the algorithms that learn from a fixed dataset."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import SupervisedConfig
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.metrics import Metrics, merge
from nemo_rl.objectives.interface import Loss
from nemo_rl.run.loop import Run, Validation


def batch_of(examples: Sequence[Conversation] | Sequence[Pair]) -> Batch:
    """A pair is one unit and one group, chosen first, so that its prompt is computed once."""
    units = [(e.chosen, e.rejected) if isinstance(e, Pair) else (e,) for e in examples]
    samples = [sample for unit in units for sample in unit]
    owners = [index for index, unit in enumerate(units) for _ in unit]
    ids, masks, images = [s.token_ids for s in samples], [s.loss_mask for s in samples], [s.images for s in samples]
    return Batch.from_lists(ids, masks, group=owners, unit=owners, images=images)


def fit(
    run: Run[Any],
    cfg: SupervisedConfig,
    loss: Loss,
    prepare: Callable[[Sequence[Any]], Batch],
    *,
    prefix: str = "validation-default",
    loss_name: str = "loss",
) -> None:
    """Train on `prepare(examples)`, and validate on the same loss."""
    policy = run.policy
    size = cfg.val_global_batch_size or run.recipe.examples_per_step

    def validate(examples: list[Any], step: int) -> tuple[Metrics, list[Any]]:
        metrics = merge(policy.evaluate(prepare(part), loss) for part in batched(examples, size))
        return {loss_name if name == "loss" else name: value for name, value in metrics.items()}, []

    for step in run.steps(Validation(validate, cfg.val_batches * size if cfg.val_batches > 0 else None, prefix)):
        batch = prepare(step.examples)
        with step.timed("policy_training"):
            step.log(policy.train(batch, loss))
