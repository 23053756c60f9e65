"""Off-policy distillation across tokenizers.

On the fixed text of an SFT dataset, the student learns the next-token distributions of teachers whose tokenizers may
differ from its own. The models are compared where their tokens start at the same byte, through a vocabulary projection.
"""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch

from nemo_rl.algorithms.supervised import batch_of
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import CrossTokenizerRecipe
from nemo_rl.data.chat.projection import Projection
from nemo_rl.data.distillation import DistillationExample, DistillationSplits
from nemo_rl.metrics import Metrics, merge, values
from nemo_rl.objectives.distillation import CrossTokenizerLoss, TeacherOutputs, TopK
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer

_MIN_KL = 1e-4
"""A floor on the KL that dynamic scaling divides by, since a student that equals its teacher has only rounding left."""


def train(
    recipe: CrossTokenizerRecipe, steps: Steps, policy: Trainer, teachers: list[Trainer], data: DistillationSplits
) -> None:
    projected = list(zip(teachers, data.projections, strict=True))

    def validate(examples: list[DistillationExample], step: int) -> tuple[Metrics, list[Any]]:
        parts = batched(examples, recipe.examples_per_step)
        return merge(policy.evaluate(*run_teachers(recipe, projected, part)) for part in parts), []

    for step in steps.with_validation(validate, recipe.distillation.max_val_samples):
        with step.timed("teacher_logprob_inference"):
            batch, loss = run_teachers(recipe, projected, step.examples)
        with step.timed("policy_training"):
            if recipe.loss_fn.dynamic_loss_scaling:  # from the whole batch, so that no split of it changes the ratio
                sizes = values(policy.evaluate(batch, loss))
                loss.kl_weight, loss.ce_weight = sizes["ce_loss"] / max(sizes["kl_loss"], _MIN_KL), 1.0
            step.log(policy.train(batch, loss))


def run_teachers(
    recipe: CrossTokenizerRecipe,
    teachers: Sequence[tuple[Trainer, Projection]],
    examples: Sequence[DistillationExample],
) -> tuple[Batch, CrossTokenizerLoss]:
    """Run each teacher on its own tokens. Return the student's batch, and a loss that holds handles to their top-k."""
    cfg, outputs = recipe.loss_fn, []
    for index, (teacher, projection) in enumerate(teachers):
        size = len(projection.teacher)
        head = TopK(min(cfg.vocab_topk, size), size, cfg.temperature, torch.from_numpy(projection.teacher))
        parts = teacher.infer_sharded(batch_of([example.teachers[index] for example in examples]), head)
        outputs.append(TeacherOutputs(head, parts, torch.from_numpy(projection.student)))
    batch = batch_of(examples)
    batch.samples["teacher_index"] = torch.arange(len(batch))
    batch.tokens["teacher_positions"] = torch.cat([torch.tensor(example.positions).T for example in examples])
    sizes = [math.log(output.head.below) if cfg.normalize_teacher_by_vocab else 1.0 for output in outputs]
    weights = [teacher.weight * size / min(sizes) for teacher, size in zip(recipe.teachers, sizes, strict=True)]
    return batch, CrossTokenizerLoss(cfg, outputs, weights)
