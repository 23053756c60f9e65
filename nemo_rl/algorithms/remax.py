"""ReMax (Li et al., 2024): REINFORCE, with the reward of the prompt's greedy reply as the baseline."""

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs, train_policy
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import baseline_advantages
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.rollouts.shaping import shaped_rewards
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: GRPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None, rollouts: Rollouts) -> None:
    loss = PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    for step in steps:
        batch, greedy = rollouts.collect(step, reads_tokens=False).batch, rollouts.greedy(step)
        step.log({f"greedy_{name}": greedy.metrics()[name] for name in ("reward", "reward_failures")})

        baselines = shaped_rewards(greedy, recipe.grpo)  # [prompts], shaped as the samples' rewards have been
        advantages = baseline_advantages(batch.samples["rewards"], batch.samples["group"], baselines)
        batch.samples["advantages"] = clip_advantages(advantages, recipe)

        if reference:
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
        add_prev_logprobs(step, batch, policy, recipe)

        train_policy(step, batch, policy, loss, recipe)
        rollouts.refit(policy.weights())
