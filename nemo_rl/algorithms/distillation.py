"""On-policy distillation (Agarwal et al., 2024, "GKD"): the student samples, and learns the teacher's top-k there."""

import logging
from dataclasses import replace
from typing import Any

import torch

from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import DistillationRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode, Reward
from nemo_rl.environments.registry import Environments
from nemo_rl.metrics import Metrics
from nemo_rl.models import quirks
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.distillation import DistillationLoss, Lessons, TopK
from nemo_rl.run.loop import Run, Validation
from nemo_rl.run.reward_model import start_environments
from nemo_rl.run.teachers import start_teachers, unscored

logger = logging.getLogger(__name__)


def train(run: Run[DistillationRecipe]) -> None:
    recipe, cfg, sampler = run.recipe, run.recipe.distillation, run.recipe.policy.generation
    (teacher,) = start_teachers(recipe, run.policy, run.keep)
    # Rows past the tokenizer's are padding, of which the teacher may have more than the student.
    size = min(len(run.tokenizer), quirks.setting(load_config(recipe.policy), "vocab_size"))
    head = TopK(min(cfg.topk_logits_k, size), size, recipe.teacher_models["teacher"].generation.temperature)
    if no_answer := unscored(recipe, run.data):
        logger.info("%s has no answer, so no sample is scored. The loss needs none.", no_answer)
        environments = _Unscored({}, set())
    else:
        environments = run.enter_context(start_environments(recipe.env, run.data.env_names, run.cluster.training))
    rollouts = run.rollouts(environments)

    def taught(batch: Batch, *, drift: bool) -> tuple[Batch, DistillationLoss]:
        """With `drift`, the sampler's log-probs are of the distribution that is trained, and are compared with it."""
        tokens = {name: values for name, values in batch.tokens.items() if drift or name != "generation_logprobs"}
        tokens["teacher_positions"] = (torch.arange(len(batch.mask)) - batch.per_token(batch.starts))[:, None]
        loss = DistillationLoss(recipe.loss_fn, Lessons(head, teacher.hold(batch, head)), sampler.temperature)
        return replace(batch, tokens=tokens, samples=batch.samples | {"lesson": torch.arange(len(batch))}), loss

    def logged(metrics: Metrics) -> Metrics:
        return {name: own for name, own in metrics.items() if not (no_answer and name == "reward_failures")}

    def validate(prompts: list[Prompt], step: int) -> tuple[Metrics, list[dict[str, Any]]]:
        rollout = rollouts.validate(prompts, step)
        metrics = run.policy.evaluate(*taught(rollout.batch, drift=False))
        return metrics | logged(rollout.validation_metrics()), rollout.records()

    on_policy = recipe.updates_per_step == 1 and sampler.top_k is None and sampler.top_p == 1
    rollouts.update(run.policy.weights())
    for step in run.steps(Validation(validate, cfg.max_val_samples)):
        with step.timed("generation"):
            rollout = rollouts.collect(step.examples, step.number)
        with step.timed("teacher_logprob_inference"):
            batch, loss = taught(rollout.batch, drift=on_policy)
        with step.timed("policy_training"):
            step.log(run.policy.train(batch, loss) | logged(rollout.metrics()))
        rollouts.check_drift(rollout, step.metrics)
        rollouts.update(run.policy.weights())
        step.samples = rollout.records()


class _Unscored(Environments):
    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        return [Reward(None, {})] * len(episodes)
