"""Safe RLHF (Dai et al., 2023): the most reward that keeps the mean cost under a limit, by a Lagrange multiplier.

The baselines are those of each prompt's group, where the paper learns a critic for the reward and one for the cost.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.grpo import SafeRLHFConfig
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.metrics import Count, Mean
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.run.loop import Run


class Multiplier:
    """λ, learnt through its logarithm so that it stays positive."""

    def __init__(self, config: SafeRLHFConfig) -> None:
        self._config, self.value = config, config.lambda_init

    def update(self, cost: float) -> None:
        """The paper's ln λ ← ln λ + α · λ · (cost − limit)."""
        config = self._config
        logarithm = math.log(self.value) + config.lambda_lr * self.value * (cost - config.cost_limit)
        self.value = math.exp(min(max(logarithm, -20.0), math.log(config.lambda_max)))

    def mix(self, reward: Tensor, cost: Tensor) -> Tensor:
        return (reward - self.value * cost) / (1 + self.value)

    def save(self, folder: Path, hurry: bool) -> None:
        folder.mkdir()
        (folder / "lambda.json").write_text(json.dumps(self.value))

    def load(self, folder: Path) -> None:
        if folder.exists():  # else the checkpoint is from a run without the constraint
            self.value = json.loads((folder / "lambda.json").read_bytes())


def train(run: Run[GRPORecipe]) -> None:
    cfg, online = run.recipe.grpo, Online(run)
    multiplier = run.keep("multiplier", Multiplier(cfg.safe_rlhf))
    for step, rollout in online.steps():
        batch = rollout.batch
        scores = online.environments.score([replace(e, env_name=cfg.safe_rlhf.cost_env_name) for e in rollout.episodes])
        costs = torch.tensor([math.nan if score is None else score for score in scores], dtype=torch.float64)
        if known := int((~costs.isnan()).sum()):
            multiplier.update(float(costs.nanmean()))
        step.log({"cost": Mean(float(costs.nansum()), known), "cost_failures": Count(len(costs) - known)})
        step.log({"lambda": Mean(multiplier.value)})
        batch.samples["advantages"] = group_advantages(
            multiplier.mix(batch.samples["rewards"], costs),
            batch.samples["group"],
            leave_one_out=cfg.use_leave_one_out_baseline,
            normalize=cfg.normalize_rewards,
        )
        online.add_logprobs(step, batch)
        online.train(step, batch)
