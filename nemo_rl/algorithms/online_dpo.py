"""Online DPO (Guo et al., 2024, "Direct Language Model Alignment from Online AI Feedback").

It is DPO on pairs of the policy's own samples, in which the sample with the higher reward is the chosen one.
"""

from nemo_rl.algorithms.online import add_prev_logprobs, policy_head, reference_logprobs, train_policy
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.metrics import Count
from nemo_rl.objectives.advantages import ranked_pairs
from nemo_rl.objectives.preference import OnlineDPOLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer, rollouts: Rollouts) -> None:
    loss = OnlineDPOLoss(recipe.loss_fn.reference_policy_kl_penalty, policy_head(recipe))
    for step in steps:
        pairs = ranked_pairs(rollouts.collect(step, reads_tokens=False).batch)
        step.log({"pairs": Count(int(pairs.trained.count_nonzero()) // 2)})

        pairs.tokens["reference_logprobs"] = reference_logprobs(step, pairs, reference, recipe)
        add_prev_logprobs(step, pairs, policy, recipe)

        train_policy(step, pairs, policy, loss, recipe)
        rollouts.refit(policy.weights())
