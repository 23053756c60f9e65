"""GRPO (Shao et al., 2024, "DeepSeekMath"): each sample is judged against the others for its prompt."""

from typing import Any

from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.registry import Environments
from nemo_rl.metrics import Metrics
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Run, Validation


def train(run: Run[GRPORecipe]) -> None:
    recipe, cfg, sampler = run.recipe, run.recipe.grpo, run.recipe.policy.generation
    environments = run.enter_context(Environments(recipe.env, run.data.env_names))
    policy = run.policy
    reference = policy.reference() if recipe.uses_reference else None
    rollouts = run.keep("rollouts", Rollouts(recipe, run.generator, environments, run.tokenizer))
    loss = PolicyGradientLoss(recipe.loss_fn, TokenLogprobs(sampler.temperature, sampler.top_k, sampler.top_p))

    def validate(prompts: list[Prompt], step: int) -> tuple[Metrics, list[dict[str, Any]]]:
        rollout = rollouts.validate(prompts, step)
        names = {"reward": "accuracy", "mean_gen_tokens_per_sample": "avg_length"}
        return {names.get(name, name): value for name, value in rollout.metrics().items()}, rollout.records()

    rollouts.update(policy.weights())
    for step in run.steps(Validation(validate, cfg.max_val_samples)):
        with step.timed("generation"):
            rollout = rollouts.collect(step.examples, step.number, step.upcoming)
        batch = rollout.batch
        batch.samples["advantages"] = group_advantages(
            batch.samples["rewards"],
            batch.samples["group"],
            leave_one_out=cfg.use_leave_one_out_baseline,
            normalize=cfg.normalize_rewards,
        )
        with step.timed("policy_and_reference_logprobs"):
            if recipe.updates_per_step > 1:  # with one, the old log-probs are the current ones
                batch.tokens["prev_logprobs"] = policy.infer(batch, loss.head)["logprobs"]
            if reference:
                batch.tokens["reference_logprobs"] = reference.infer(batch, TokenLogprobs(sampler.temperature))[
                    "logprobs"
                ]
        with step.timed("policy_training"):
            step.log(policy.train(batch, loss))
        rollouts.check_drift(rollout, step.metrics)
        rollouts.update(policy.weights())
        step.log(rollout.metrics())
        step.samples = rollout.records()
