"""GRPO (Shao et al., 2024, "DeepSeekMath"): each sample is judged against the others for its prompt.

DAPO, GSPO, Dr. GRPO, RLOO and CISPO are this loop under other keys.
"""

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.run.loop import Run


def train(run: Run[GRPORecipe]) -> None:
    cfg, online = run.recipe.grpo, Online(run)
    for step, rollout in online.steps():  # sampling, scoring, refits, validation, logs and checkpoints
        batch = rollout.batch
        batch.samples["advantages"] = group_advantages(
            batch.samples["rewards"],
            batch.samples["group"],
            leave_one_out=cfg.use_leave_one_out_baseline,
            normalize=cfg.normalize_rewards,
        )
        online.add_logprobs(step, batch)
        online.train(step, batch)
