"""GRPO (Shao et al., 2024, "DeepSeekMath"): a sample's advantage is its reward relative to its prompt's other samples.

DAPO, GSPO, Dr. GRPO, RLOO and CISPO are this loop with other recipe keys.
"""

from nemo_rl.algorithms.online import (
    PolicyUpdate,
    add_own_advantages,
    add_prev_logprobs,
    clip_advantages,
    policy_head,
    reference_logprobs,
)
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None, rollouts: Rollouts) -> None:
    cfg, loss = recipe.grpo, PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    for step in steps:  # `steps` resumes, validates, logs and saves checkpoints
        # Sample a group of completions for each prompt, and score them. An engine with devices of its own hands over
        # the first groups while it still works on the others.
        update = PolicyUpdate(step, policy, loss, recipe, rollouts)
        for rollout in rollouts.stream(step, update.parts, reads_tokens=bool(cfg.adv_estimator.function)):
            batch = rollout.batch

            # The KL penalty needs the reference's log-probs, and the clipped ratio the policy's before its update.
            if reference:
                batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
            add_prev_logprobs(step, batch, policy, recipe)

            # Compare each reward with the others of its group.
            if cfg.adv_estimator.function:
                add_own_advantages(rollout, cfg.adv_estimator.function, recipe)
            else:
                rewards, groups = batch.samples["rewards"], batch.samples["group"]
                advantages = group_advantages(
                    rewards, groups, leave_one_out=cfg.use_leave_one_out_baseline, normalize=cfg.normalize_rewards
                )
                batch.samples["advantages"] = clip_advantages(advantages, recipe)
            update.add(batch)

        # Update the weights, then refit the engine so that the next samples come from them.
        update.finish()
        rollouts.refit(policy.weights())
