"""PPO (Schulman et al., 2017, "Proximal Policy Optimization Algorithms"), with a value model and GAE."""

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import PPORecipe
from nemo_rl.objectives.advantages import gae_targets, token_rewards
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.value import ValueLoss, value_batch
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(
    recipe: PPORecipe, steps: Steps, policy: Trainer, critic: Trainer, reference: Trainer | None, rollouts: Rollouts
) -> None:
    loss, value_loss = PolicyGradientLoss(recipe.loss_fn, policy_head(recipe)), ValueLoss(recipe.value_loss_fn)
    needs_logprobs = recipe.loss_fn.use_kl_in_reward or recipe.ppo.seq_logprob_error_threshold
    for step in steps:
        trains_policy = step.number > recipe.ppo.policy_training_start_step  # until then, the critic warms up alone
        batch = rollouts.collect(step).batch
        batch.mask_out(batch.samples["rewards"].isnan())  # a failed score trains nothing
        if trains_policy or needs_logprobs:
            if reference:
                batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
            add_prev_logprobs(step, batch, policy, recipe)

        # Estimate each token's advantage from the critic's values and the rewards, less any KL penalty.
        with step.timed("value_inference"):
            values = critic.infer(value_batch(batch), value_loss.head)["values"]
        rewards = token_rewards(batch, batch.samples["rewards"]) - loss.reward_penalty(batch)
        advantages, returns = gae_targets(batch, rewards, values, recipe.ppo.adv_estimator)
        batch.tokens["advantages"] = clip_advantages(advantages, recipe)

        # Each model gets all of its epochs as one batch, so that its learning-rate scheduler steps once.
        with step.timed("value_training"):
            targets = value_batch(batch, returns=returns, prev_values=values)
            targets = Batch.concatenate([targets] * recipe.ppo.ppo_epochs)
            step.log({f"critic/{name}": metric for name, metric in critic.train(targets, value_loss).items()})
        if trains_policy:
            with step.timed("policy_training"):
                step.log(policy.train(Batch.concatenate([batch] * recipe.ppo.ppo_epochs), loss))
        if trains_policy or recipe.policy.generation.colocated.enabled:  # a refit also hands shared devices over
            rollouts.refit(policy.weights())
