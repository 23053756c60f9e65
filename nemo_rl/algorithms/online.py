"""The pieces of a step that the algorithms which learn from rewards share. Each algorithm's own loop calls them."""

from dataclasses import replace

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import RewardRecipe
from nemo_rl.metrics import Count, Step
from nemo_rl.objectives.function import function_advantages
from nemo_rl.objectives.interface import Loss, TokenLogprobs
from nemo_rl.rollouts.rollout import RECORDED_FIELDS, Rollout
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.rollouts.shaping import truncated
from nemo_rl.training.interface import Trainer

MAX_PARTS = 8
"""The most parts in which a step's gradient is accumulated. Each costs a wait for the slowest rank."""
_SAMPLES_AT_ONCE = 64


def policy_head(recipe: RewardRecipe) -> TokenLogprobs:
    """Return the head that computes log-probs under the temperature, top-k and top-p that the engine samples with."""
    sampling = recipe.policy.generation
    return TokenLogprobs(sampling.temperature, sampling.top_k, sampling.top_p)


def reference_logprobs(step: Step, batch: Batch, reference: Trainer, recipe: RewardRecipe) -> Tensor:
    """Return the reference model's [tokens] log-probs, under the sampling temperature but without top-k or top-p."""
    with step.timed("policy_and_reference_logprobs"):
        return reference.infer(batch, TokenLogprobs(recipe.policy.generation.temperature))["logprobs"]


def add_prev_logprobs(step: Step, batch: Batch, policy: Trainer, recipe: RewardRecipe) -> None:
    """Add the policy's log-probs from before this step's updates to the batch: the denominator of PPO's ratio.

    With one optimizer step for each rollout and no dropout they equal those of the training pass, so this forward pass
    is skipped unless the advantages or `seq_logprob_error_threshold` need them. That threshold is applied here: it
    masks the samples on which the trainer and the engine disagree.
    """
    threshold = recipe.loop.seq_logprob_error_threshold
    with step.timed("policy_and_reference_logprobs"):
        if recipe.needs_prev_logprobs:
            outputs = policy.infer(batch, policy_head(recipe))
            batch.tokens["prev_logprobs"] = outputs["logprobs"]
            batch.tokens["prev_unfiltered_logprobs"] = outputs["unfiltered_logprobs"]
    if threshold:
        compared = replace(batch, tokens={name: batch.tokens[name] for name in (*RECORDED_FIELDS, "prev_logprobs")})
        errors = torch.cat([_summed_errors(part.fetched()) for part in compared.split(_SAMPLES_AT_ONCE)])
        batch.mask_out(rejected := errors > threshold * batch.trained)
        step.log({"num_masked_seqs_by_logprob_error": Count(int(rejected.sum()))})


def _summed_errors(batch: Batch) -> Tensor:
    return batch.per_sample((batch.tokens["prev_logprobs"] - batch.tokens["generation_logprobs"]).abs().exp())


def clip_advantages(advantages: Tensor, recipe: RewardRecipe) -> Tensor:
    """Clamp advantages to the recipe's `advantage_clip_low` and `advantage_clip_high`, if it sets either."""
    bounds = recipe.loop.advantage_clip_low, recipe.loop.advantage_clip_high
    return advantages if bounds == (None, None) else advantages.clamp(*bounds)


def add_own_advantages(rollout: Rollout, function: str, recipe: RewardRecipe) -> None:
    """Add what `grpo.adv_estimator.function` returns to the batch, for each sample or for each token."""
    batch, lengths = rollout.batch, torch.tensor([len(episode.completion_ids) for episode in rollout.episodes])
    advantages, per_token = function_advantages(function, batch, lengths=lengths, truncated=truncated(rollout))
    (batch.tokens if per_token else batch.samples)["advantages"] = clip_advantages(advantages, recipe)


def train_policy(step: Step, batch: Batch, policy: Trainer, loss: Loss, recipe: RewardRecipe) -> None:
    """Train on the batch `ppo_epochs` times, step the learning-rate scheduler once, and log the metrics."""
    _mask_failed_scores(batch, recipe)
    with step.timed("policy_training"):
        for left in reversed(range(recipe.loop.ppo_epochs)):
            step.log(policy.train(batch, loss, step_scheduler=not left))


def _mask_failed_scores(batch: Batch, recipe: RewardRecipe) -> None:
    if recipe.loss_fn.loss_function and recipe.needs_rewards:  # an advantage of 0 would not keep a failed score out
        batch.mask_out(batch.samples["rewards"].isnan())


class PolicyUpdate:
    """Does what `train_policy` does, for a rollout that may arrive in up to `parts` parts.

    Each part's gradient is computed when it is added. That needs a single optimizer step for the rollout, and
    advantages that depend on nothing outside a sample's group. Otherwise `parts` is 1.
    """

    def __init__(self, step: Step, policy: Trainer, loss: Loss, recipe: RewardRecipe, rollouts: Rollouts) -> None:
        self._step, self._policy, self._loss, self._recipe = step, policy, loss, recipe
        separable = recipe.updates_per_step == 1 and "grpo.adv_estimator.function" not in recipe.functions
        self.parts = min(MAX_PARTS, policy.most_parts(recipe.samples_per_step)) if separable and rollouts.streams else 1
        self._gradient = policy.gradient_sum(loss) if self.parts > 1 else None
        self._samples_left = recipe.samples_per_step

    def add(self, batch: Batch) -> None:
        if not self._gradient:
            return train_policy(self._step, batch, self._policy, self._loss, self._recipe)
        _mask_failed_scores(batch, self._recipe)
        self._samples_left -= len(batch)
        with self._step.timed("policy_training"):
            self._gradient.add(batch, last=not self._samples_left)

    def finish(self) -> None:
        if self._gradient:
            with self._step.timed("policy_training"):
                self._step.log(self._gradient.finish() | self._policy.step_optimizer())
                self._policy.step_scheduler()
