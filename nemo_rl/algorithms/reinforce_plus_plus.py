"""REINFORCE++ (Hu et al., 2025): returns that carry the KL penalty, whitened over the whole rollout."""

import torch

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import gae, group_advantages, token_rewards, whiten
from nemo_rl.run.loop import Run


def train(run: Run[GRPORecipe]) -> None:
    cfg, online = run.recipe.grpo, Online(run)
    for step, rollout in online.steps():
        batch, rewards = rollout.batch, rollout.batch.samples["rewards"]
        batch.mask.logical_and_(~batch.per_token(rewards.isnan()))
        if cfg.adv_estimator.minus_baseline:
            rewards = group_advantages(rewards, batch.samples["group"], leave_one_out=False, normalize=False)
        online.add_logprobs(step, batch)
        per_token = token_rewards(batch, rewards) - online.loss.reward_penalty(batch)
        batch.tokens["advantages"] = whiten(gae(batch, per_token, torch.zeros_like(per_token), 1.0, 1.0), batch)
        online.train(step, batch)
