"""Finds the problems of a recipe's own functions, and the keys that its loss or its estimator would not read."""

import difflib
from collections.abc import Iterator
from inspect import Parameter

from nemo_rl import plugins
from nemo_rl.config.schema.recipe import DPORecipe, GRPORecipe, Recipe, RewardRecipe
from nemo_rl.environments.agents.environment import has_agent
from nemo_rl.errors import UserError
from nemo_rl.preflight.problems import Preflight

_TOKENS = "logprobs reference_logprobs token_ids token_loss_mask"
_SAMPLED = f"{_TOKENS} prev_logprobs generation_logprobs rewards group"
_FIELDS = {
    "sft.loss_function": f"{_TOKENS} prev_logprobs unfiltered_logprobs entropy positions group",
    "dpo.loss_function": (
        f"{_TOKENS} chosen_logprobs rejected_logprobs reference_chosen_logprobs reference_rejected_logprobs "
        "chosen_lengths rejected_lengths beta"
    ),
    "loss_fn.loss_function": f"{_SAMPLED} advantages unfiltered_logprobs entropy positions age",
    "grpo.adv_estimator.function": f"{_SAMPLED} scored reward_parts lengths truncated",
}
"""The arguments that each function may count on."""
_READ_BY = {
    "label_smoothing": ("robust", "simpo"),
    "simpo_gamma": ("simpo",),
    "cpo_alpha": ("simpo",),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), ("kto", "apo_zero_unpaired")),
}
"""The keys of `dpo` that only some loss types read."""
_OF_PAIRS = ("preference_average_log_probs", "sft_average_log_probs", "preference_loss_weight", "sft_loss_weight")
_OF_THE_RATIO = (
    "ratio_clip_min ratio_clip_max ratio_clip_c sequence_level_importance_ratios use_cispo disable_ppo_ratio"
)


def check_objective(found: Preflight, recipe: Recipe) -> None:
    """Record the problems of the recipe's loss and estimator. Its functions are imported, and not called."""
    for key, name in recipe.functions.items():
        with found.attempt():
            _check_function(recipe, key, name, copied=bool(found.workers and not found.workers.in_process))
    if isinstance(recipe, DPORecipe):
        found.problems += _dpo_problems(recipe)
    if isinstance(recipe, RewardRecipe) and recipe.loss_fn.loss_function:
        for name in filter(recipe.loss_fn.model_dump(exclude_defaults=True).__contains__, _OF_THE_RATIO.split()):
            found.problems.append(
                f"loss_fn.{name} belongs to the loss that loss_fn.loss_function replaces; do that in the function, "
                f"and override with ~loss_fn.{name}"
            )
    if isinstance(recipe, GRPORecipe):
        found.problems += _estimator_problems(recipe)
        if recipe.teacher_models and found.data:
            with found.attempt():
                for source in (part.source for part in found.data.train.parts):
                    if "agent_ref" not in source.columns:
                        recipe.on_policy_distillation.teacher_of(source.env_name, {})


def _check_function(recipe: Recipe, key: str, name: str, copied: bool) -> None:
    """Raise unless the function can be loaded and called. `copied` says that the workers are other processes."""
    stays_here = isinstance(name, plugins.ObjectName) and not (copied and key.endswith("loss_function"))
    if not stays_here and (problem := plugins.cannot_load(name)):
        raise UserError(f"{key}={name}: {problem}")
    if not callable(function := plugins.load(name, key)):
        raise UserError(f"{key}={name} is a {type(function).__name__}; name a function")
    fields = _FIELDS[key].split() + ["teacher_logprobs"] * bool(recipe.teacher_models)
    for argument, parameter in plugins.parameters(function).items():
        if parameter.default is not Parameter.empty or argument.startswith("*"):
            continue
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise UserError(f"{key}={name} is called by keyword, and takes `{argument}` only by position; wrap it")
        if argument not in fields:
            near = "".join(f"did you mean `{other}`? " for other in difflib.get_close_matches(argument, fields, 1, 0.5))
            raise UserError(
                f"{key}={name} needs an argument `{argument}`, and there is no such field; {near}"
                f"the fields are {', '.join(fields)}, and any other argument needs a default"
            )


def _dpo_problems(recipe: DPORecipe) -> Iterator[str]:
    cfg = recipe.dpo
    given = cfg.model_dump(exclude_defaults=True)
    for name, types in _READ_BY.items():
        if name in given and cfg.loss_type not in types:
            yield f"dpo.{name} is for dpo.loss_type={' or '.join(types)}; choose that, or override with ~dpo.{name}"
    if cfg.loss_function:
        takes = recipe.asked_for("dpo.loss_function")
        for name in ("loss_type", "preference_average_log_probs"):
            if name in given:
                yield f"dpo.{name} belongs to the loss that dpo.loss_function replaces; override with ~dpo.{name}"
        if "reference_policy_kl_penalty" in given and takes and not takes & {"beta", "**"}:
            yield (
                "dpo.reference_policy_kl_penalty reaches dpo.loss_function as `beta`, which it does not take; add "
                "that argument, or override with ~dpo.reference_policy_kl_penalty"
            )
    if cfg.unpaired:
        for name in _OF_PAIRS:
            if given.get(name) or (name == "preference_loss_weight" and name in given):
                yield f"dpo.{name} is for pairs, and not for dpo.loss_type={cfg.loss_type}; override with ~dpo.{name}"
    for key, size in {
        "policy.train_global_batch_size": recipe.examples_per_step,
        "dpo.val_global_batch_size": cfg.val_global_batch_size,
    }.items():
        if size == 1 and cfg.loss_type == "kto":
            yield f"KTO estimates its KL term on the other rows of a batch, and {key}=1 has none; use 2 or more"


def _estimator_problems(recipe: GRPORecipe) -> Iterator[str]:
    cfg, method, teachers = recipe.grpo, recipe.method, recipe.on_policy_distillation
    if cfg.adv_estimator.function and method != "grpo":
        yield f"grpo.adv_estimator.function takes the place of `{method}`; override with ~grpo.adv_estimator.name"
    if cfg.adv_estimator.reward_weights and method != "gdpo":
        yield "grpo.adv_estimator.reward_weights is for GDPO; override with grpo.adv_estimator.name=gdpo, or remove it"
    if teachers.enabled and method != "opd":
        yield "on_policy_distillation has no effect by itself; override with grpo.adv_estimator.name=opd"
    if method in ("gdpo", "opd"):
        for name in ("reward_scaling", "reward_shaping"):
            if getattr(cfg, name).enabled:
                yield (
                    f"grpo.{name} changes the total reward, from which `{method}` does not learn; "
                    f"override with grpo.{name}.enabled=false"
                )
    if method == "gdpo":
        yield from _gdpo_problems(recipe)
    if method == "opd" and not recipe.teacher_models:
        yield (
            "grpo.adv_estimator.name=opd needs a teacher; override with on_policy_distillation.enabled=true "
            "on_policy_distillation.teacher_model_by_agent_name.default_teacher=MODEL"
        )
    elif method == "opd" and teachers.default_teacher_alias not in (None, *teachers.teacher_model_by_agent_name):
        yield (
            f"on_policy_distillation.default_teacher_alias={teachers.default_teacher_alias} is no key of "
            f"teacher_model_by_agent_name; use {' or '.join(teachers.teacher_model_by_agent_name)}"
        )


def _gdpo_problems(recipe: GRPORecipe) -> Iterator[str]:
    own, weights = recipe.reward_part_weights, recipe.grpo.adv_estimator.reward_weights
    names = sorted({name for _, name in own})
    if weights and set(own.values()) - {1}:
        yield "grpo.adv_estimator.reward_weights and the weights of `reward_functions` say the same thing; keep one"
    if weights and not any(weights):
        yield "grpo.adv_estimator.reward_weights are all 0; give one part a weight"
    if any(map(has_agent, recipe.env.values())):  # it may return parts of its own
        return
    if len(names) < 2:
        yield (
            "grpo.adv_estimator.name=gdpo needs a reward of two or more parts; list them in "
            "env.<name>.reward_functions, or override with grpo.adv_estimator.name=grpo"
        )
    elif weights and len(weights) != len(names):
        yield f"grpo.adv_estimator.reward_weights has {len(weights)} item(s); give one for each of {', '.join(names)}"
