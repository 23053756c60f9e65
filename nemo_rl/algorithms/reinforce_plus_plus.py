"""REINFORCE++ (Hu et al., 2025): returns that carry the KL penalty, whitened over the whole rollout."""

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import whitened_returns
from nemo_rl.run.loop import Run


def train(run: Run[GRPORecipe]) -> None:
    cfg, online = run.recipe.grpo, Online(run)
    for step, rollout in online.steps():
        batch = rollout.batch
        batch.mask.logical_and_(~batch.per_token(batch.samples["rewards"].isnan()))
        online.add_logprobs(step, batch)
        batch.tokens["advantages"] = whitened_returns(
            batch, online.loss.reward_penalty(batch), minus_baseline=cfg.adv_estimator.minus_baseline
        )
        online.train(step, batch)
