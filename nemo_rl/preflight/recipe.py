"""Checks a recipe, and loads its tokenizer and data, before any weights load. Runs and `nemo-rl check` start here."""

import contextlib
import logging
from functools import partial
from pathlib import Path

from transformers import PreTrainedConfig

from nemo_rl.checkpoints.changes import keep_earlier_values
from nemo_rl.checkpoints.format import TrainingInfo
from nemo_rl.checkpoints.store import require_writable
from nemo_rl.cluster import devices, placement
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import (
    CrossTokenizerRecipe,
    PPORecipe,
    Recipe,
    RMRecipe,
    RolloutRecipe,
    SFTRecipe,
)
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.check import missing_files
from nemo_rl.data.distillation import with_teachers
from nemo_rl.data.loading import load_data
from nemo_rl.data.sampler import BatchSampler
from nemo_rl.environments import references, registry
from nemo_rl.environments.agents.external.launch import with_own_rows
from nemo_rl.generation import registry as engines
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.source import with_tokenizer
from nemo_rl.preflight.colocated_models import check_teacher, cross_tokenizer_problems, value_problems
from nemo_rl.preflight.objectives import check_objective
from nemo_rl.preflight.problems import Preflight, position_problems, trainable_skeleton
from nemo_rl.preflight.rollouts import rollout_problems
from nemo_rl.preflight.tokens import token_problems
from nemo_rl.rollouts.reward_model import head_label
from nemo_rl.rollouts.teachers import first_unanswered_row
from nemo_rl.rollouts.workers import why_on_driver
from nemo_rl.training import layout, optimizer

logger = logging.getLogger(__name__)


def colocation(recipe: Recipe) -> ColocatedConfig | None:
    """Return the keys that place the generation workers, or None if the algorithm does not sample."""
    return recipe.policy.generation.colocated if isinstance(recipe, RolloutRecipe) else None


def expected_device(cluster: ClusterConfig) -> str:
    """Guess the workers' device type without starting a cluster. Workers on other machines are taken to have GPUs."""
    elsewhere = cluster.num_nodes > 1 or placement.ray_address() is not None
    return cluster.device if cluster.device != "auto" else devices.accelerator() or ("cuda" if elsewhere else "cpu")


def total_steps(recipe: Recipe, batches: int | None) -> int | None:
    """Return the most steps that a run can take, given the batches in all of its epochs, or None if it has no end."""
    limits = (recipe.loop.max_num_steps, batches)
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)


def preflight(recipe: Recipe) -> Preflight:
    """Run every check that earlier failures leave possible, so that all problems are reported at once."""
    found, policy, loop = Preflight(), recipe.policy, recipe.loop
    device = expected_device(recipe.cluster)
    resumed = follow_checkpoint(recipe)
    with found.attempt():
        require_writable(recipe.checkpointing)
    with found.attempt():
        found.workers = placement.plan(recipe.cluster, colocation(recipe))
    with found.attempt():
        found.config = found.config_of(policy)
        found.check_weights(policy, found.config, scalar_head=recipe.scalar_head)
        policy = follow_adapter(found, recipe, found.config)
        model = trainable_skeleton(policy, found.config, scalar_head=recipe.scalar_head)
        found.problems += position_problems(policy, found.config, model)
    if found.workers:
        found.problems += layout.problems(policy, found.workers.training_workers, found.config, device)
    if policy.reward_model_cfg.enabled not in (None, recipe.scalar_head):
        found.problems.append("policy.reward_model_cfg.enabled must be true for `rm` and false otherwise; remove it")
    if recipe.checkpointing.export_adapter_only and not policy.parallelism.lora_cfg.enabled:
        found.problems.append(
            f"checkpointing.export_adapter_only=true needs an adapter; set {policy.key('lora_cfg')}.enabled=true, "
            "or set it to false"
        )
    if (stored := policy.dtensor_cfg.lora_cfg.base_precision) and not policy.parallelism.lora_cfg.enabled:
        logger.warning(
            "policy.dtensor_cfg.lora_cfg.base_precision=%s has no effect, and the whole model is trained; "
            "for LoRA, set %s.enabled=true.",
            *(stored, policy.key("lora_cfg")),
        )
    from_steps = found.config is not None and head_label(found.config) == "process"
    if from_steps and isinstance(recipe, RMRecipe) and recipe.rm.objective != "process":  # it would keep that label
        found.problems.append(
            f"policy.model_name={policy.model_name} is a process reward model; "
            "set rm.objective=process, or start from another model"
        )
    if (found.config and not found.unreachable) or policy.tokenizer.name not in (None, policy.model_name):
        with found.attempt():
            found.tokenizer = load_tokenizer(with_tokenizer(policy))

    teachers = [check_teacher(found, recipe, key, own, device) for key, own in recipe.teacher_models.items()]

    data = with_own_rows(recipe.data, recipe.env) if isinstance(recipe, RolloutRecipe) else recipe.data
    found.problems += (missing := missing_files(data))
    if found.tokenizer is not None and not missing:
        with found.attempt():
            last_turn = isinstance(recipe, SFTRecipe) and recipe.sft.only_unmask_final
            load = partial(load_data, seed=loop.seed, only_last_turn=last_turn, own_rewards=_need_no_answer(recipe))
            load = partial(load, split_documents=isinstance(recipe, SFTRecipe))  # a teacher would split elsewhere
            by_prompt = not resumed or "split_by_prompt" in resumed.data  # version 0.1.0 held rows out one by one
            found.data = load(data, policy, found.tokenizer, recipe.example_kind, split_by_prompt=by_prompt)
            found.problems += token_problems(found.data, found.tokenizer, found.config) if found.config else ()
            if isinstance(recipe, CrossTokenizerRecipe) and None not in teachers:
                found.data = with_teachers(found.data, recipe, found.tokenizer, teachers)
            size, shuffle, epochs = recipe.examples_per_step, recipe.data.shuffle, loop.max_num_epochs
            found.sampler = BatchSampler(
                found.data.train, size, shuffle=shuffle, seed=loop.seed, max_epochs=epochs, split_by_prompt=by_prompt
            )
    steps = total_steps(recipe, found.sampler.total_batches) if found.sampler else 1
    policy_steps = steps and recipe.policy_steps(steps)
    if found.sampler and steps and not policy_steps:
        logger.warning(
            "The run's %d step(s) all lie in the value model's warm-up, so the policy is not trained; "
            "to train it, lower ppo.policy_training_start_step.",
            steps,
        )
    saved = recipe.checkpointing.enabled and recipe.checkpointing.save_optimizer
    found.problems += optimizer.problems(policy, 1 if policy_steps == 0 else policy_steps, saved=saved)
    check_objective(found, recipe)
    if isinstance(recipe, PPORecipe):
        with found.attempt():
            found.problems += value_problems(found, recipe, device)
    if isinstance(recipe, CrossTokenizerRecipe):
        found.problems += cross_tokenizer_problems(recipe)
    if isinstance(recipe, RolloutRecipe):
        _check_rollouts(found, recipe, device)
    elif recipe.cluster.rollout_workers:
        found.problems.append(
            f"cluster.rollout_workers is for runs that sample, and `{recipe.algorithm}` does not; remove it"
        )
    found.problems = list(dict.fromkeys(found.problems))  # a model that cannot be built fails several checks
    return found


def _check_rollouts(found: Preflight, recipe: RolloutRecipe, device: str) -> None:
    """Record the problems with the stop conditions, the sampling keys, the engine and the environments."""
    policy = recipe.policy
    if found.config and found.tokenizer is not None:
        with found.attempt():
            StopRule(policy, found.config, found.tokenizer)
    found.problems += rollout_problems(recipe)
    if found.workers:
        with found.attempt():
            setting = EngineContext(policy, found.config, device, found.workers.generation)
            found.problems += engines.problems(setting, recipe.asynchrony)
            if recipe.token_budget and policy.generation.bad_words and (hosted := engines.plan(setting)):
                found.problems.append(
                    f"{hosted.title} would miss one of policy.generation.bad_words that a carried sample has begun; "
                    f"override with {recipe.algorithm}.partial_rollout.enabled=false, or "
                    "policy.generation.backend=builtin"
                )
    named = {dataset.env_name for dataset in recipe.data.datasets("train").values() if dataset.env_name}
    names, unanswered = (found.data.env_names, found.data.unanswered) if found.data else (named, [])
    if count := recipe.cluster.rollout_workers:
        alone = "its one worker runs there" if found.workers and found.workers.in_process else None
        if reason := why_on_driver(recipe, names) or alone:
            found.problems.append(
                f"cluster.rollout_workers={count}, but the samples stay on the driver, because {reason}; remove it"
            )
    single_turn = not recipe.needs_rewards and recipe.loop.max_rollout_turns == 1
    # Distillation can do without rewards, but further turns would need the environments.
    if single_turn and found.data and first_unanswered_row(recipe, found.data):
        names, unanswered = set(), []
    names = names | recipe.other_environments
    found.check_environments(recipe.env, names, unanswered, device, on_megatron=policy.megatron_cfg.enabled)
    if found.data and names:
        with found.attempt():
            references.check(recipe.env, found.data.sources, recipe.other_environments)


def follow_checkpoint(recipe: Recipe) -> TrainingInfo | None:
    """If the recipe resumes a run, give it the earlier values that the run keeps, and describe a checkpoint of it."""
    config = recipe.checkpointing
    for folder in Path(config.checkpoint_dir).expanduser().glob("step_*") if config.enabled else ():
        with contextlib.suppress(OSError, ValueError, TypeError):  # The store reports a damaged checkpoint.
            keep_earlier_values(recipe, info := TrainingInfo.read(folder).completed())
            return info
    return None


def follow_adapter(found: Preflight, recipe: Recipe, config: PreTrainedConfig) -> PolicyConfig:
    """Give the recipe's policy the settings of any adapter that it trains further, and return the policy."""
    policy = found.with_its_adapter(recipe.policy, config, scalar_head=recipe.scalar_head)
    if policy is not recipe.policy and isinstance(recipe, PPORecipe):
        value = recipe.value_model  # it inherits what the recipe says, and not what the policy's adapter has
        for name in ("dtensor_cfg", "megatron_cfg", "hf_config_overrides"):
            setattr(recipe.value, name, getattr(value, name))
    recipe.policy = policy
    return policy


def _need_no_answer(recipe: Recipe) -> dict[str, list[str]]:
    """Return the environments whose rows need no answer, each with its built-in parts.

    Distillation learns from prompts alone, so there the default environment is among them.
    """
    own = registry.own_rewards(recipe.env) if isinstance(recipe, RolloutRecipe) else {}
    return {"math": [], **own} if isinstance(recipe, RolloutRecipe) and not recipe.needs_rewards else own
