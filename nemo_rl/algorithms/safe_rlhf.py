"""Safe RLHF (Dai et al., 2023): maximise the reward while a Lagrange multiplier keeps the mean cost under a limit.

The baseline is that of each prompt's group, as in GRPO. The paper learns a critic for the reward and one for the cost.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs, train_policy
from nemo_rl.config.schema.grpo import SafeRLHFConfig
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.metrics import Count, Mean
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None, rollouts: Rollouts) -> None:
    cfg, loss = recipe.grpo, PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    multiplier, cost_env = steps.checkpointer.keep("multiplier", Multiplier(cfg.safe_rlhf)), cfg.safe_rlhf.cost_env_name
    for step in steps:
        batch = (rollout := rollouts.collect(step)).batch

        # Score the same episodes in the cost environment, and move λ by their mean cost.
        scores = rollouts.environments.score([replace(e, env_name=cost_env) for e in rollout.episodes])
        costs = torch.tensor([math.nan if score is None else score for score in scores], dtype=torch.float64)
        if scored := int((~costs.isnan()).sum()):
            multiplier.update(float(costs.nanmean()))
        else:
            step.why_untrained = lambda: f"env.{cost_env} could score no sample. Mend that environment"
        step.log({"cost": Mean(float(costs.nansum()), scored), "cost_failures": Count(len(costs) - scored)})
        step.log({"lambda": Mean(multiplier.value)})

        rewards, groups = multiplier.mix(batch.samples["rewards"], costs), batch.samples["group"]
        advantages = group_advantages(
            rewards, groups, leave_one_out=cfg.use_leave_one_out_baseline, normalize=cfg.normalize_rewards
        )
        batch.samples["advantages"] = clip_advantages(advantages, recipe)

        if reference:
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
        add_prev_logprobs(step, batch, policy, recipe)

        train_policy(step, batch, policy, loss, recipe)
        rollouts.refit(policy.weights())


class Multiplier:
    """The Lagrange multiplier λ, which is learnt through its logarithm so that it stays positive."""

    def __init__(self, config: SafeRLHFConfig) -> None:
        self._config, self.value, self.updates = config, config.lambda_init, 0

    def update(self, cost: float) -> None:
        """Take the paper's step for a mean cost: ln λ ← ln λ + α · λ · (cost − limit)."""
        config, self.updates = self._config, self.updates + 1
        logarithm = math.log(self.value) + config.lambda_lr * self.value * (cost - config.cost_limit)
        self.value = math.exp(min(max(logarithm, -20.0), math.log(config.lambda_max)))

    def mix(self, reward: Tensor, cost: Tensor) -> Tensor:
        """Return the [samples] rewards that the policy learns from."""
        return (reward - self.value * cost) / (1 + self.value)

    def save(self, folder: Path, hurry: bool) -> None:
        folder.mkdir()
        (folder / "lambda.json").write_text(json.dumps(self.value))

    def load(self, folder: Path) -> None:
        if folder.exists():  # otherwise the checkpoint is from a run without the constraint
            self.value = json.loads((folder / "lambda.json").read_bytes())
