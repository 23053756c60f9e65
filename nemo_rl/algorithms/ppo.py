"""PPO (Schulman et al., 2017, "Proximal Policy Optimization Algorithms"), with a value model and GAE."""

from nemo_rl.algorithms.online import Online
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import PPORecipe
from nemo_rl.objectives.advantages import gae_targets, token_rewards
from nemo_rl.objectives.value import ValueLoss, drawn_in, states
from nemo_rl.run.loop import Run


def train(run: Run[PPORecipe]) -> None:
    recipe, cfg = run.recipe, run.recipe.ppo
    critic, value_loss = run.trainer("value", recipe.value_model, scalar_head=True), ValueLoss(recipe.value_loss_fn)
    online = Online(run)
    for step, rollout in online.steps():
        batch = rollout.batch
        batch.mask.logical_and_(~batch.per_token(batch.samples["rewards"].isnan()))
        online.add_logprobs(step, batch)
        with step.timed("value_inference"):
            values = drawn_in(critic.infer(states(batch), value_loss.head)["values"])
        rewards = token_rewards(batch, batch.samples["rewards"]) - online.loss.reward_penalty(batch)
        batch.tokens["advantages"], returns = gae_targets(batch, rewards, values, cfg.adv_estimator)
        with step.timed("value_training"):
            targets = Batch.concatenate([states(batch, returns=returns, prev_values=values)] * cfg.ppo_epochs)
            step.log({f"critic/{name}": metric for name, metric in critic.train(targets, value_loss).items()})
        online.train(step, Batch.concatenate([batch] * cfg.ppo_epochs))
