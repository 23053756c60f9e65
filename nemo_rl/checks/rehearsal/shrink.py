"""Shrinks a recipe to one that runs in seconds on a laptop, changing as little of it as possible."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.checks.rehearsal import task, tiny
from nemo_rl.cluster import devices, placement
from nemo_rl.config.schema.policy import MEGATRON_NAMES, PolicyConfig
from nemo_rl.config.schema.recipe import GRPORecipe, Recipe, RewardRecipe, RolloutRecipe
from nemo_rl.config.tree import lookup
from nemo_rl.environments.agents.environment import plays_chats
from nemo_rl.models import shapes
from nemo_rl.models.loading import load_config
from nemo_rl.preflight.recipe import colocation

MAX_WORKERS, STEPS, EXAMPLES, SAMPLES, NEW_TOKENS, LENGTH = 4, 4, 8, 4, 8, 128
# At a real rate, a few steps would change so little that stale weights or a wrong gradient would not show.
LEARNING_RATE = 3e-3

type Tree = dict[str, Any]

# When they need too many workers, the last is given up first.
_SIZES = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size")
_ENGINE_SIZES = {
    "vllm": (("tensor_parallel_size", "pipeline_parallel_size"), ("expert_parallel_size",)),
    "sglang": (("tp_size", "pp_size"), ("ep_size",)),
    "trtllm": (("tensor_parallel_size",), ("moe_expert_parallel_size",)),
}
"""For each engine, the sizes whose product is its number of workers, and those that subdivide these workers."""
_MODEL_KEYS = ("model_name", "hf_config_overrides", "trust_remote_code", "is_vlm")
_FULL_SIZE_KEYS = (
    "tokenizer hf_config_overrides scheduler megatron_cfg.scheduler megatron_cfg.optimizer.min_lr "
    "megatron_cfg.num_layers_in_first_pipeline_stage megatron_cfg.num_layers_in_last_pipeline_stage "
    "sequence_packing.train_mb_tokens sequence_packing.logprob_mb_tokens dynamic_batching.train_mb_tokens "
    "dynamic_batching.logprob_mb_tokens generation.stop_token_ids projection_matrix_path megatron_cfg.mtp_num_layers"
)


def shrink(recipe: Recipe, folder: Path) -> Tree:
    """Return the rehearsal's recipe. Its models and data go into `folder`, as will its logs and checkpoints."""
    tree = recipe.model_dump(mode="json", exclude_unset=True)
    loop = tree.setdefault(recipe.section, {})
    steps = STEPS if recipe.loop.max_num_steps < 0 else max(2, min(STEPS, recipe.loop.max_num_steps))
    loop |= {"max_num_steps": steps, "max_num_epochs": -1, "val_period": steps // 2}
    loop |= {"val_at_start": True, "val_at_end": True}
    if loop.get("policy_training_start_step"):  # or the policy would never train
        loop["policy_training_start_step"] = 1
    rows = task.rows(recipe.example_kind, 8 * EXAMPLES, recipe.policy.is_vlm)
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tree["data"] = {"train": {"data_path": str(file), "split_validation_size": EXAMPLES}}
    tree["policy"] |= {"max_total_sequence_length": LENGTH, "train_global_batch_size": EXAMPLES}
    if isinstance(recipe, RolloutRecipe):
        _rollouts(recipe, tree)
    else:
        loop.pop("val_global_batch_size", None)
        loop |= {"num_prompts_per_step": EXAMPLES} if hasattr(recipe.loop, "num_prompts_per_step") else {}

    models = dict(_models({name: tree[name] for name in ("policy", *tree)}))
    if tree.get("value"):  # it may name no model, and then has the policy's
        models["value"] = tree["value"]
    # At the full rate, samples that are a step old would be further from the policy than a run allows.
    stale = isinstance(recipe, RolloutRecipe) and (recipe.asynchrony.enabled or recipe.token_budget)
    rate = LEARNING_RATE / 2 if stale else LEARNING_RATE
    for seed, (key, section) in enumerate(models.items()):
        _model(section, folder / key, seed, rate, trained=key in ("policy", "value"))
    if isinstance(recipe, GRPORecipe) and recipe.teacher_models:
        _teachers(recipe, tree["on_policy_distillation"], folder)
    workers = _workers(recipe, tree, list(models.values()))
    on_gpus = devices.count(recipe.cluster.device) >= workers  # never with `auto`
    tree["cluster"] = tree.get("cluster", {}) | {"num_nodes": 1, "gpus_per_node": workers}
    tree["cluster"]["device"] = recipe.cluster.device if on_gpus else "cpu"
    if recipe.cluster.rollout_workers:
        tree["cluster"]["rollout_workers"] = 1
    for section in () if on_gpus else models.values():
        _remove(section, "megatron_cfg.fp8_cfg megatron_cfg.transformer_impl")

    saving = tree.setdefault("checkpointing", {})
    saving |= {"enabled": True, "checkpoint_dir": str(folder / "checkpoints"), "save_period": steps // 2}
    _remove(saving, "checkpoint_must_save_by max_restarts")
    logger = tree.setdefault("logger", {})
    logger |= {name: False for name in logger if name.endswith("_enabled") and name != "tensorboard_enabled"}
    logger["log_dir"] = str(folder)
    return tree


def _rollouts(recipe: RolloutRecipe, tree: Tree) -> None:
    cfg, loop, policy = recipe.loop, tree[recipe.section], tree["policy"]
    size = min(cfg.num_generations_per_prompt, SAMPLES)
    loop |= {"num_prompts_per_step": EXAMPLES, "num_generations_per_prompt": size}
    loop["val_num_generations_per_prompt"] = SAMPLES
    several = (recipe.policy.train_global_batch_size or math.inf) < recipe.samples_per_step
    policy["train_global_batch_size"] = EXAMPLES * size // 2 if several else None
    policy.setdefault("generation", {})["max_new_tokens"] = NEW_TOKENS
    if recipe.token_budget:
        loop["partial_rollout"]["token_budget"] = NEW_TOKENS // 2
    if recipe.policy.generation.vllm_cfg.fp8_setting:  # a tiny model is smaller than one of FP8's blocks
        _remove(policy["generation"], "vllm_cfg.precision vllm_cfg.kv_cache_dtype")
    if isinstance(recipe, RewardRecipe) and (shaping := recipe.loop.reward_shaping).enabled:
        loop["reward_shaping"] |= {"max_response_length": NEW_TOKENS, "overlong_buffer_length": 2}
        loop["reward_shaping"]["overlong_buffer_penalty"] = min(0.1, shaping.overlong_buffer_penalty)

    # A random model earns nothing from a real task's reward, and so would have no gradient. Reward models stay.
    name = next(iter(recipe.data.datasets("train").values())).env_name or "rehearsal"
    own = {"reward_function": f"{task.__name__}.letters", "reward_input": "messages"}
    rewards: Tree = {other: own | {"reward_function": f"{task.__name__}.digits"} for other in recipe.other_environments}
    rewards[name] = {"class_path": f"{task.__name__}.Again"} if cfg.max_rollout_turns > 1 else own
    if name in recipe.env and plays_chats(recipe.env[name]):
        rewards[name] = {"agent": f"{task.__name__}.agent"}
    if isinstance(recipe, GRPORecipe) and recipe.method == "gdpo":
        count = len(recipe.grpo.adv_estimator.reward_weights or ()) or 2
        parts = [own | {"name": f"letters_{number}"} for number in range(count)]
        rewards[name] = (rewards[name] if "agent" in rewards[name] else {}) | {"reward_functions": parts}
    given = tree.get("env", {})
    tree["env"] = {key: given[key] if lookup(given.get(key), "model_name") else new for key, new in rewards.items()}
    tree["data"]["train"]["env_name"] = name


def _teachers(recipe: GRPORecipe, cfg: Tree, folder: Path) -> None:
    """Replace the teachers of `opd` by tiny ones. The generated rows name no agent, so they go to the default one."""
    names, small = cfg["teacher_model_by_agent_name"], {}
    for seed, teacher in enumerate(recipe.teacher_models.values(), 1):
        section = teacher.model_dump(include=set(_MODEL_KEYS))
        _model(section, folder / f"teacher_{seed}", seed, 0, trained=False)
        small[teacher.model_name] = section["model_name"]
    cfg["teacher_model_by_agent_name"] = {alias: small[name] for alias, name in names.items()}
    cfg["default_teacher_alias"] = cfg.get("default_teacher_alias") or next(iter(names))
    cfg["strict_agent_name_match"] = False


def _models(node: Any, key: str = "") -> Iterator[tuple[str, Tree]]:
    """Yield the dotted key and the section of everything in the recipe that has a `model_name`."""
    if isinstance(node, dict) and node.get("model_name"):
        yield key, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _models(child, f"{key}.{name}".lstrip("."))


def _model(section: Tree, folder: Path, seed: int, rate: float, trained: bool) -> None:
    """Replace a section's model by a tiny one, saved in `folder`. `seed` is its index, which is 0 for the policy."""
    if section.get("model_name"):
        policy = PolicyConfig(**{key: section[key] for key in _MODEL_KEYS if key in section})
        merged = folder.name.startswith("teachers.")  # those have tokenizers of their own
        tiny.save(shapes.stand_in(policy) or load_config(policy), folder, seed, merged=merged)
        section["model_name"] = str(folder)
    _remove(section, _FULL_SIZE_KEYS)
    small = {"max_total_sequence_length": LENGTH, "train_micro_batch_size": 1}
    section |= {key: small[key] for key in small.keys() & section}
    if trained and seed:
        _remove(section, "train_global_batch_size")  # so it is the policy's
    if trained and (not seed or "optimizer" in section):
        section.setdefault("optimizer", {}).setdefault("kwargs", {})["lr"] = rate
    if trained and lookup(section, "megatron_cfg.optimizer") is not None:
        section["megatron_cfg"]["optimizer"]["lr"] = rate


def _workers(recipe: Recipe, tree: Tree, models: list[Tree]) -> int:
    """Shrink the parallel sizes of every model and engine, in place, and return the number of workers needed."""
    real = placement.plan(recipe.cluster, colocation(recipe))
    engine, room = 1, MAX_WORKERS
    if isinstance(recipe, RolloutRecipe):
        generation, backend = tree["policy"]["generation"], recipe.policy.generation.backend
        for name, (sizes, again) in _ENGINE_SIZES.items():
            size = _at_most_two(cfg := generation.get(f"{name}_cfg", {}), sizes, room if real.colocated else 2)
            _at_most_two(cfg, again, room)
            if name == backend or (name, backend, recipe.cluster.device) == ("vllm", "auto", "cuda"):
                engine = size
        if not real.colocated:
            generation["colocated"]["resources"], room = {"gpus_per_node": engine}, 2

    needs = [engine if real.colocated else 1]
    for section in models:
        megatron = lookup(section, "megatron_cfg.enabled")
        cfg = section.get("megatron_cfg" if megatron else "dtensor_cfg", {})
        *sizes, experts = (MEGATRON_NAMES[name] if megatron else name for name in (*_SIZES, "expert_parallel_size"))
        replicas = real.training_workers // math.prod(cfg.get(name, 1) for name in sizes)
        need = _at_most_two(cfg, sizes, room)
        stages = cfg.get(sizes[-1], 1)
        need = max(need * (2 if replicas > 1 else 1), stages * _at_most_two(cfg, [experts], room // stages))
        if cfg.get("dp_replicate_size", 1) > 1:  # two copies of two shards take all the workers
            fits = room == MAX_WORKERS and all(cfg.get(name, 1) == 1 for name in sizes)
            cfg["dp_replicate_size"], need = (2, room) if fits else (1, need)
        needs.append(min(need, room))
    return max(needs) + (0 if real.colocated else engine)


def _at_most_two(cfg: Tree, names: Any, room: int) -> int:
    """Sets each size above 1 to 2, or to 1 once the product would pass `room`. Returns the product."""
    product = 1
    for name in names:
        if (cfg.get(name) or 1) > 1:
            cfg[name] = 2 if 2 * product <= room else 1
            product *= cfg[name]
    return product


def _remove(tree: Tree, keys: str) -> None:
    for key in keys.split():
        section, _, name = key.rpartition(".")
        ((lookup(tree, section) if section else tree) or {}).pop(name, None)
