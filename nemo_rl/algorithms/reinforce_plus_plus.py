"""REINFORCE++ (Hu et al., 2025): a token's advantage is its return, with the KL penalty, whitened over the rollout."""

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs, train_policy
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import whitened_returns
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None, rollouts: Rollouts) -> None:
    cfg, loss = recipe.grpo.adv_estimator, PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    for step in steps:
        batch = rollouts.collect(step).batch
        batch.mask_out(batch.samples["rewards"].isnan())  # a failed score trains nothing

        # The log-probs come before the advantages, because the KL penalty may be part of each token's reward.
        if reference:
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
        add_prev_logprobs(step, batch, policy, recipe)

        advantages = whitened_returns(batch, loss.reward_penalty(batch), minus_baseline=cfg.minus_baseline)
        batch.tokens["advantages"] = clip_advantages(advantages, recipe)

        train_policy(step, batch, policy, loss, recipe)
        rollouts.refit(policy.weights())
