"""Online DPO (Guo et al., 2024, "Direct Language Model Alignment from Online AI Feedback"): DPO on fresh pairs."""

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.metrics import Count
from nemo_rl.objectives.advantages import ranked_pairs
from nemo_rl.objectives.preference import OnlineDPOLoss
from nemo_rl.run.loop import Run


def train(run: Run[GRPORecipe]) -> None:
    online = Online(run)
    loss = OnlineDPOLoss(run.recipe.loss_fn.reference_policy_kl_penalty, online.loss.head)
    for step, rollout in online.steps():
        pairs = ranked_pairs(rollout.batch)
        step.log({"pairs": Count(int(pairs.trained.count_nonzero()) // 2)})
        online.add_logprobs(step, pairs)
        online.train(step, pairs, loss)
