"""GDPO (Liu et al., 2026): GRPO for a reward of several parts, each of which is normalised in its group by itself."""

import torch
from torch import Tensor

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs, train_policy
from nemo_rl.batch import REWARD_PART
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.errors import UserError
from nemo_rl.objectives.advantages import decoupled_advantages
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.rollout import Rollout
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None, rollouts: Rollouts) -> None:
    cfg, loss = recipe.grpo, PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    for step in steps:
        batch = (rollout := rollouts.collect(step, reads_tokens=False)).batch

        weights = _weights(recipe, rollout) | {"": 1.0}
        batch.samples[REWARD_PART] = _unnamed_part(rollout)
        advantages = decoupled_advantages(
            batch, weights, leave_one_out=cfg.use_leave_one_out_baseline, normalize=cfg.normalize_rewards
        )
        batch.samples["advantages"] = clip_advantages(advantages, recipe)

        if reference:
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
        add_prev_logprobs(step, batch, policy, recipe)

        train_policy(step, batch, policy, loss, recipe)
        rollouts.refit(policy.weights())


def _unnamed_part(rollout: Rollout) -> Tensor:
    """Return the [samples] rewards that no part holds: a whole reward with none, or an agent's one number. Else NaN."""
    rewards, agents = rollout.batch.samples["rewards"], [episode.agent_rewards or {} for episode in rollout.outlines]
    numbers = rewards.new_tensor([own["reward"] if own.keys() == {"reward"} else torch.nan for own in agents])
    for part in rollout.batch.reward_parts.values():
        rewards = rewards.where(part.isnan(), numbers)
    return rewards


def _weights(recipe: GRPORecipe, rollout: Rollout) -> dict[str, Tensor | float]:
    """Return each part's weight: its item of `reward_weights`, or else its [samples] weights in their environments."""
    own, given = recipe.reward_part_weights, recipe.grpo.adv_estimator.reward_weights
    names = sorted({name for _, name in own} | rollout.batch.reward_parts.keys())
    # An agent names its parts as it returns them, so only now are they known.
    if not rollout.batch.samples["rewards"].isnan().all() and (len(names) < 2 or len(given or names) != len(names)):
        raise UserError(
            f"GDPO needs a reward of two or more parts, and one item of any grpo.adv_estimator.reward_weights for "
            f"each, but the parts are {names}; have the agent return each part by name, for every episode"
        )
    if given:
        return dict(zip(names, given, strict=False))
    return {name: torch.tensor([own.get((e.env_name, name), 1.0) for e in rollout.outlines]) for name in names}
