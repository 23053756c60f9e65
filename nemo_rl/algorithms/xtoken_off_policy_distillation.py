"""Off-policy distillation across tokenizers: on fixed text, the student learns what its teachers would write next."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch

from nemo_rl.algorithms.supervised import batch_of
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import CrossTokenizerRecipe
from nemo_rl.data.projection import Projection
from nemo_rl.data.taught import Taught, TaughtSplits
from nemo_rl.metrics import Metrics, merge, values
from nemo_rl.objectives.distillation import CrossTokenizerLoss, Lessons, TopK
from nemo_rl.run.loop import Run, Validation
from nemo_rl.run.teachers import start_teachers
from nemo_rl.training.interface import Trainer


def train(run: Run[CrossTokenizerRecipe]) -> None:
    recipe, policy = run.recipe, run.policy
    assert isinstance(run.data, TaughtSplits)
    teachers = list(zip(start_teachers(recipe, policy, run.keep), run.data.projections, strict=True))

    def validate(examples: list[Taught], step: int) -> tuple[Metrics, list[Any]]:
        parts = batched(examples, recipe.examples_per_step)
        return merge(policy.evaluate(*taught(recipe, teachers, part)) for part in parts), []

    for step in run.steps(Validation(validate, recipe.distillation.max_val_samples)):
        with step.timed("teacher_logprob_inference"):
            batch, loss = taught(recipe, teachers, step.examples)
        with step.timed("policy_training"):
            if recipe.loss_fn.dynamic_loss_scaling:  # from the whole batch, so that no split of it changes the ratio
                sizes = values(policy.evaluate(batch, loss))
                loss.kl_weight, loss.ce_weight = sizes["ce_loss"] / max(sizes["kl_loss"], _LEAST_KL), 1.0
            step.log(policy.train(batch, loss))


_LEAST_KL = 1e-4  # a student that is its teacher has only rounding to scale up


def taught(
    recipe: CrossTokenizerRecipe, teachers: Sequence[tuple[Trainer, Projection]], examples: Sequence[Taught]
) -> tuple[Batch, CrossTokenizerLoss]:
    """Run the teachers. Returns the student's batch, and the loss that knows where their top-k is."""
    cfg, lessons = recipe.loss_fn, []
    for index, (teacher, projection) in enumerate(teachers):
        size = len(projection.teacher)
        head = TopK(min(cfg.vocab_topk, size), size, cfg.temperature, torch.from_numpy(projection.teacher))
        parts = teacher.hold(batch_of([example.teachers[index] for example in examples]), head)
        lessons.append(Lessons(head, parts, torch.from_numpy(projection.student)))
    batch = batch_of(examples)
    batch.samples["lesson"] = torch.arange(len(batch))
    batch.tokens["teacher_positions"] = torch.cat([torch.tensor(example.positions).T for example in examples])
    sizes = [math.log(own.head.below) if cfg.normalize_teacher_by_vocab else 1.0 for own in lessons]
    weights = [teacher.weight * size / min(sizes) for teacher, size in zip(recipe.teachers, sizes, strict=True)]
    return batch, CrossTokenizerLoss(cfg, lessons, weights)
