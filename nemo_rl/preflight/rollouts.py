"""Finds recipe keys that contradict each other, in the algorithms that sample."""

from collections.abc import Iterator

from nemo_rl.cluster import placement
from nemo_rl.config.schema.grpo import GRPOConfig
from nemo_rl.config.schema.recipe import LoopRecipe, PPORecipe, RewardRecipe, RolloutRecipe
from nemo_rl.environments.agents.environment import plays_chats
from nemo_rl.training.layout import divisors


def rollout_problems(recipe: RolloutRecipe) -> Iterator[str]:
    """Yield a message, with its fix, for each conflict among the keys of the batch, the method and the loss."""
    yield from _batch_problems(recipe)
    if isinstance(recipe, RewardRecipe):
        yield from _method_problems(recipe)
        yield from _loss_problems(recipe)
        yield from _partial_rollout_problems(recipe)
    if isinstance(recipe, PPORecipe):
        yield from _warm_up_problems(recipe)


def _warm_up_problems(recipe: PPORecipe) -> Iterator[str]:
    cfg, key = recipe.ppo.async_ppo, "ppo.async_ppo.warmup_generation_lead_steps"
    if not (cfg.enabled and (lead := cfg.warmup_generation_lead_steps)):
        return
    if not (recipe.ppo.policy_training_start_step and recipe.steps_ahead):
        yield (
            f"{key}={lead} needs ppo.policy_training_start_step and ppo.async_ppo.max_trajectory_age_steps to be "
            f"above 0; set those, or override with {key}=null"
        )
    elif lead < recipe.steps_ahead:
        yield f"{key}={lead} is less than max_trajectory_age_steps; use {recipe.steps_ahead} or more, or null"


def _batch_problems(recipe: RolloutRecipe) -> Iterator[str]:
    name, samples, size = recipe.algorithm, recipe.samples_per_step, recipe.policy.train_global_batch_size
    if size and samples % size:
        nearest = sorted(sorted(divisors(samples), key=lambda divisor: abs(divisor - size))[:2])
        yield (
            f"policy.train_global_batch_size={size} does not divide a rollout's {samples} samples "
            f"({name}.num_prompts_per_step × {name}.num_generations_per_prompt); use {' or '.join(map(str, nearest))}"
        )
    if recipe.steps_ahead and recipe.policy.generation.colocated.enabled:
        share = "num_nodes" if recipe.cluster.num_nodes > 1 else "gpus_per_node"
        more = " cluster.gpus_per_node=2" * (recipe.cluster.num_nodes * recipe.cluster.gpus_per_node == 1)
        yield (
            f"{recipe.asynchrony.KEY}.enabled=true needs workers that only generate; override with "
            f"policy.generation.colocated.enabled=false {placement.RESOURCES}.{share}=1{more}"
        )


def _method_problems(recipe: RewardRecipe) -> Iterator[str]:
    """Yield the keys of the algorithm's section that its method cannot honour."""
    cfg, name, method = recipe.loop, recipe.algorithm, recipe.method
    plain = method == "reinforce_plus_plus" and isinstance(cfg, GRPOConfig) and not cfg.adv_estimator.minus_baseline
    own_loss = recipe.loss_fn.loss_function and "advantages" not in recipe.asked_for("loss_fn.loss_function")
    own = own_loss or "grpo.adv_estimator.function" in recipe.functions or isinstance(recipe, LoopRecipe)
    # Whether the baseline comes from a prompt's samples. A user's function may need none.
    needs_group = not (plain or own) and method not in ("ppo", "remax", "opd")
    if recipe.steps_ahead and method not in ("grpo", "ppo", "reinforce_plus_plus", "gdpo", "opd"):
        yield f"`{method}` does not run asynchronously; override with grpo.async_grpo.enabled=false"
    if cfg.use_dynamic_sampling and (recipe.steps_ahead or method in ("remax", "safe_rlhf", "opd")):
        other = "asynchronous rollouts" if recipe.steps_ahead else f"`{method}`"
        yield f"dynamic sampling does not go with {other}; override with {name}.use_dynamic_sampling=false"
    if cfg.batch_multiplier != 1 and not cfg.use_dynamic_sampling:
        yield f"{name}.batch_multiplier={cfg.batch_multiplier:g} is for dynamic sampling; use 1"
    scaling, shaping = cfg.reward_scaling, cfg.reward_shaping
    if scaling.enabled and scaling.source_max <= scaling.source_min:
        yield f"{name}.reward_scaling.source_max={scaling.source_max:g} must be above source_min; raise it"
    if isinstance(cfg, GRPOConfig) and method != "safe_rlhf" and cfg.safe_rlhf.model_dump(exclude_defaults=True):
        yield "grpo.safe_rlhf limits no cost by itself; override with grpo.adv_estimator.name=safe_rlhf"
    if shaping.enabled and shaping.stop_properly_penalty_coef is not None:
        if scaling.enabled and min(scaling.target_min, scaling.target_max) < 0:
            yield (
                f"{name}.reward_shaping.stop_properly_penalty_coef would raise the negative rewards that "
                f"{name}.reward_scaling gives, and so favour samples that were cut off; use target_min=0"
            )
    elif shaping.enabled:
        if not shaping.max_response_length:
            yield f"{name}.reward_shaping.max_response_length is missing; set it to policy.generation.max_new_tokens"
        elif shaping.overlong_buffer_length > shaping.max_response_length:
            yield f"{name}.reward_shaping.overlong_buffer_length is more than max_response_length; lower it"
    if cfg.num_generations_per_prompt == 1 and (cfg.use_dynamic_sampling or needs_group):
        yield (
            f"{name}.num_generations_per_prompt=1 gives a sample nothing to be compared with, so every advantage "
            "would be 0; use 2 or more"
        )


def _loss_problems(recipe: RewardRecipe) -> Iterator[str]:
    """Yield the keys of `loss_fn` that conflict with each other or with the method."""
    loss, per_token = recipe.loss_fn, recipe.method in ("ppo", "reinforce_plus_plus")
    if recipe.steps_ahead and not recipe.loss_fn.use_importance_sampling_correction:
        yield (
            f"{recipe.asynchrony.KEY}.enabled=true trains on samples of older weights, which biases the gradient; "
            "override with loss_fn.use_importance_sampling_correction=true"
        )
    fp8 = recipe.policy.generation.vllm_cfg.fp8_setting
    if fp8 and not loss.use_importance_sampling_correction and recipe.method != "online_dpo":  # it has no such weight
        yield (
            f"policy.generation.vllm_cfg.{fp8} samples from a rounded policy, which biases the gradient; "
            "override with loss_fn.use_importance_sampling_correction=true"
        )
    if recipe.method == "online_dpo":
        if not loss.reference_policy_kl_penalty:
            yield "loss_fn.reference_policy_kl_penalty is Online DPO's β, and must be above 0; use 0.1, say"
        given = loss.model_dump(exclude_defaults=True, exclude_none=True)
        for name in sorted(given.keys() - {"reference_policy_kl_penalty"}):
            yield f"loss_fn.{name} has no effect in Online DPO; override with ~loss_fn.{name}"
    for name in ("sequence_level_importance_ratios", "length_normalizer"):
        if getattr(loss, name) and loss.token_level_loss:
            yield f"loss_fn.{name} works on whole samples; override with loss_fn.token_level_loss=false"
    forms = [n for n in ("disable_ppo_ratio", "use_cispo", "sequence_level_importance_ratios") if getattr(loss, n)]
    if len(forms) > 1:
        yield f"loss_fn.{forms[0]} and loss_fn.{forms[1]} are two different losses; keep one"
    if loss.force_on_policy_ratio and recipe.updates_per_step > 1:
        yield (
            f"loss_fn.force_on_policy_ratio=true, but a rollout makes {recipe.updates_per_step} optimizer steps; "
            "override with loss_fn.force_on_policy_ratio=false"
        )
    low, high = loss.truncated_importance_sampling_ratio_min, loss.truncated_importance_sampling_ratio
    if high and not loss.use_importance_sampling_correction:
        yield (
            f"loss_fn.truncated_importance_sampling_ratio={high:g} bounds a weight that is switched off; "
            "override with loss_fn.use_importance_sampling_correction=true"
        )
    if (kind := loss.truncated_importance_sampling_type) not in ("tis", None) and not high:
        yield f"loss_fn.truncated_importance_sampling_type={kind} needs loss_fn.truncated_importance_sampling_ratio"
    if loss.ratio_clip_c and (loss.use_cispo or loss.disable_ppo_ratio):
        yield "loss_fn.ratio_clip_c bounds PPO's ratio, which this loss lacks; override with loss_fn.ratio_clip_c=null"
    if low and (not high or low > high):
        yield f"loss_fn.truncated_importance_sampling_ratio_min={low:g} needs an upper bound above it; set one"
    if loss.use_kl_in_reward and not per_token:
        yield "only PPO and REINFORCE++ have a reward for each token; override with loss_fn.use_kl_in_reward=false"


def _partial_rollout_problems(recipe: RewardRecipe) -> Iterator[str]:
    if not recipe.token_budget:
        return
    key, turns = f"{recipe.algorithm}.partial_rollout", recipe.loop.max_rollout_turns
    on, off = f"{key}.enabled=true", f"override with {key}.enabled=false"
    if recipe.token_budget >= recipe.longest_completion:
        yield (
            f"{key}.token_budget={recipe.token_budget} would carry nothing, since no completion has more than "
            f"{recipe.longest_completion} tokens; lower it, or {off}"
        )
    if recipe.method == "online_dpo":
        yield f"{on} trains on tokens of older weights, for which Online DPO has no correction; {off}"
    elif not recipe.loss_fn.use_importance_sampling_correction:
        yield (
            f"{on} trains on tokens of older weights, which biases the gradient; "
            "override with loss_fn.use_importance_sampling_correction=true"
        )
    if recipe.steps_ahead:
        yield f"{on} is for a synchronous run, and an asynchronous one already trains while it generates; {off}"
    if turns > 1:
        yield f"{on} carries single replies, and not episodes of {recipe.algorithm}.max_rollout_turns={turns}; {off}"
    for name in (name for name, env in recipe.env.items() if plays_chats(env)):
        yield f"{on} carries single replies, and not the episodes of the agent or tools in env.{name}; {off}"
