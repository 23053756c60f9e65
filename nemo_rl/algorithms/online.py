"""What the algorithms that learn from their own samples have in common."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import RewardRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.metrics import Count, Metrics
from nemo_rl.objectives.interface import Loss, TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts import shaping
from nemo_rl.rollouts.single_turn import Rollout
from nemo_rl.run.loop import Run, Step, Validation
from nemo_rl.run.reward_model import start_environments

logger = logging.getLogger(__name__)


class Online:
    """A policy with its reference, its sampler and its environments."""

    def __init__(self, run: Run[Any]) -> None:
        recipe: RewardRecipe = run.recipe
        self._run, self._recipe, self._cfg, sampler = run, recipe, recipe.loop, recipe.policy.generation
        names = run.data.env_names | recipe.other_environments
        self.environments = run.enter_context(start_environments(recipe.env, names, run.cluster.training))
        self._reference = run.policy.reference() if recipe.uses_reference else None
        self.rollouts = run.rollouts(self.environments)
        self.loss = PolicyGradientLoss(recipe.loss_fn, TokenLogprobs(sampler.temperature, sampler.top_k, sampler.top_p))

    def steps(self) -> Iterator[tuple[Step, Rollout]]:
        """Each step with its rollout, whose `rewards` are shaped. The caller trains on it."""
        self.rollouts.update(self._run.policy.weights())
        for step in self._run.steps(Validation(self._validate, self._cfg.max_val_samples)):
            with step.timed("generation"):
                rollout = self._collect(step)
            if self._cfg.overlong_filtering:
                rollout.batch.mask.logical_and_(~rollout.batch.per_token(shaping.truncated(rollout)))
            yield step, rollout
            self.rollouts.check_drift(rollout, step.metrics)
            self.rollouts.update(self._run.policy.weights())
            step.samples = rollout.each_record()

    def add_logprobs(self, step: Step, batch: Batch) -> None:
        """Those of the policy as it is now and of the reference, as far as the recipe needs them."""
        limit = self._cfg.seq_logprob_error_threshold
        with step.timed("policy_and_reference_logprobs"):
            # With one optimizer step, the old log-probs are the current ones.
            if self._recipe.updates_per_step > 1 or self._recipe.loss_fn.use_kl_in_reward or limit:
                outputs = self._run.policy.infer(batch, self.loss.head)
                batch.tokens["prev_logprobs"] = outputs["logprobs"]
                batch.tokens["prev_unfiltered_logprobs"] = outputs["unfiltered_logprobs"]
            if self._reference:
                head = TokenLogprobs(self.loss.head.temperature)
                batch.tokens["reference_logprobs"] = self._reference.infer(batch, head)["logprobs"]
        if limit:
            errors = (batch.tokens["prev_logprobs"] - batch.tokens["generation_logprobs"]).abs().exp()
            astray = batch.per_sample(errors) > limit * batch.trained
            batch.mask.logical_and_(~batch.per_token(astray))
            step.log({"num_masked_seqs_by_logprob_error": Count(int(astray.sum()))})

    def train(self, step: Step, batch: Batch, loss: Loss | None = None) -> None:
        bounds = self._cfg.advantage_clip_low, self._cfg.advantage_clip_high
        for fields in (batch.samples, batch.tokens):
            if "advantages" in fields and bounds != (None, None):
                fields["advantages"] = fields["advantages"].clamp(*bounds)
        with step.timed("policy_training"):
            step.log(self._run.policy.train(batch, loss or self.loss))

    def shaped(self, rollout: Rollout) -> Tensor:
        return shaping.shaped_rewards(rollout, self._cfg)

    def _collect(self, step: Step) -> Rollout:
        """With dynamic sampling (Yu et al., 2025), draw prompts until enough groups have something to teach."""
        cfg, rollout = self._cfg, self.rollouts.collect(step.examples, step.number, step.upcoming)
        parts, missing = [], cfg.num_prompts_per_step
        for rounds in range(1, cfg.dynamic_sampling_max_gen_batches + 1):
            groups = shaping.mixed_groups(rollout)[:missing] if cfg.use_dynamic_sampling else []
            rollout.batch.samples["rewards"] = self.shaped(rollout)
            step.log(rollout.metrics())
            if not cfg.use_dynamic_sampling:
                return rollout
            parts += [(rollout, groups)] if groups else []
            step.log({"dynamic_sampling_num_gen_batches": Count(1)})
            missing -= len(groups)
            if not missing or rounds == cfg.dynamic_sampling_max_gen_batches or not (prompts := step.draw()):
                break
            rollout = self.rollouts.extra(prompts, step.number, rounds)
        if missing:
            logger.warning(
                "Step %d trains on %d groups too few: in the others, all rewards were equal. Raise %s.%s for more.",
                *(step.number, missing, self._recipe.algorithm, "dynamic_sampling_max_gen_batches"),
            )
        kept = shaping.join(parts or [(rollout, [0])])
        if parts:
            step.log({"filtered_reward": kept.metrics()["reward"]})
        else:  # a masked group keeps the step a step
            kept.batch.mask.zero_()
        return kept

    def _validate(self, prompts: list[Prompt], step: int) -> tuple[Metrics, list[dict[str, Any]]]:
        rollout = self.rollouts.validate(prompts, step)
        return rollout.validation_metrics(), rollout.records()
