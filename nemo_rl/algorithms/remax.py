"""ReMax (Li et al., 2024): REINFORCE, with the reward of the prompt's greedy reply as its baseline."""

from nemo_rl.algorithms.online import Online
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.objectives.advantages import baseline_advantages
from nemo_rl.run.loop import Run


def train(run: Run[GRPORecipe]) -> None:
    online = Online(run)
    for step, rollout in online.steps():
        with step.timed("generation"):
            greedy = online.rollouts.greedy(step.examples, step.number)
        step.log({f"greedy_{name}": greedy.metrics()[name] for name in ("reward", "reward_failures")})
        batch = rollout.batch
        batch.samples["advantages"] = baseline_advantages(
            batch.samples["rewards"], batch.samples["group"], baselines=online.shaped(greedy)
        )
        online.add_logprobs(step, batch)
        online.train(step, batch)
