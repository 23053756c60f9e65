"""On-policy distillation (Agarwal et al., 2024, "GKD").

The student samples, and at each sampled token it learns the teacher's distribution over the teacher's top-k tokens.
"""

from dataclasses import replace
from typing import Any

import torch

from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import DistillationRecipe
from nemo_rl.metrics import Metrics
from nemo_rl.models import quirks
from nemo_rl.objectives.distillation import DistillationLoss, TeacherOutputs, TopK
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(
    recipe: DistillationRecipe, steps: Steps, policy: Trainer, teachers: list[Trainer], rollouts: Rollouts
) -> None:
    (teacher,), cfg, sampling = teachers, recipe.distillation, recipe.policy.generation
    # Rows of a head past the tokenizer's size are padding, of which the teacher may have more than the student.
    size = min(len(rollouts.tokenizer), quirks.setting(steps.model_config, "vocab_size"))
    head = TopK(min(cfg.topk_logits_k, size), size, recipe.teacher_models["teacher"].generation.temperature)

    def run_teacher(batch: Batch, *, check_drift: bool) -> tuple[Batch, DistillationLoss]:
        """Return the student's batch, and a loss that holds handles to the teacher's top-k for it.

        With `check_drift` the batch keeps the engine's log-probs, and the loss compares the student's with them.
        """
        tokens = {name: column for name, column in batch.tokens.items() if check_drift or name != "generation_logprobs"}
        tokens["teacher_positions"] = (torch.arange(len(batch.mask)) - batch.per_token(batch.starts))[:, None]
        outputs = TeacherOutputs(head, teacher.infer_sharded(batch, head))
        loss = DistillationLoss(recipe.loss_fn, outputs, sampling.temperature)
        return replace(batch, tokens=tokens, samples=batch.samples | {"teacher_index": torch.arange(len(batch))}), loss

    def validate(prompts: list[Any], step: int) -> tuple[Metrics, list[dict[str, Any]]]:
        metrics, samples = rollouts.validation_results(rollout := rollouts.sample_validation(prompts, step))
        return policy.evaluate(*run_teacher(rollout.batch, check_drift=False)) | metrics, samples

    # The engine's log-probs are of the distribution that is trained only with one update, and no filter or dropout.
    unfiltered = sampling.top_k is None and sampling.top_p == 1
    on_policy = recipe.updates_per_step == 1 and unfiltered and not recipe.policy.dropout
    for step in steps.with_validation(validate, cfg.max_val_samples):
        batch = rollouts.collect(step).batch
        with step.timed("teacher_logprob_inference"):
            batch, loss = run_teacher(batch, check_drift=on_policy)
        with step.timed("policy_training"):
            step.log(policy.train(batch, loss))
        rollouts.refit(policy.weights())
