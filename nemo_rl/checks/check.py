"""`nemo-rl check`: tests a recipe without loading weights, and says what a step will consist of."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from nemo_rl.checks import fit
from nemo_rl.checks.gpus import GIB, GPU, find_gpu
from nemo_rl.cluster import devices
from nemo_rl.cluster.placement import Placement, ray_address
from nemo_rl.config.loading import SCHEMAS, AnyRecipe, Config, ConfigError, command_of, load_recipe
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import Recipe, RewardRecipe, RolloutRecipe
from nemo_rl.data.check import describe
from nemo_rl.errors import printable
from nemo_rl.evaluation.preflight import engine_memory, eval_preflight, plan, shared_rows
from nemo_rl.models import quirks
from nemo_rl.models.tensor_files import weight_files
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.preflight.memory_estimate import worker_memory
from nemo_rl.preflight.problems import Preflight
from nemo_rl.preflight.recipe import expected_device, follow_adapter, follow_checkpoint, preflight, total_steps
from nemo_rl.run.terminal import console
from nemo_rl.training.packing import MicroBatchBudget
from nemo_rl.training.sizing import MOST_TOKENS, is_automatic

_UNREAD_ROWS = "the rows of the data, which need the files and the tokenizer"
_TO_SAVE_MEMORY = {
    "training": "lower the micro-batch, set activation_checkpointing or use more workers",
    "generation": "lower generation.builtin_cfg.kv_cache_gb or set generation.precision=bfloat16",
}


def check(config: Config, overrides: Sequence[str], gpu_name: str | None = None) -> None:
    """Print what the recipe would do, its data and its memory estimate. Then raise `ConfigError` if it has problems.

    With `gpu_name`, the recipe is taken as it would run on that GPU, and it is a problem if it does not fit.
    """
    gpu = None if gpu_name is None else find_gpu(gpu_name)
    schema = SCHEMAS[command_of(config, overrides)]
    try:
        loaded = load_recipe(config, overrides, schema)
        recipe, hints, problems = loaded.recipe, loaded.hints, []
    except ConfigError as error:
        if error.partial is None:
            raise
        recipe, hints, problems = error.partial, [], error.problems

    def models(whole: AnyRecipe) -> Sequence[AnyRecipe]:
        whole = fit.on_gpu(whole, gpu) if gpu else whole
        return whole.each_model() if isinstance(whole, EvalRecipe) else [whole]

    def load(index: int, more: list[str]) -> AnyRecipe:
        return models(load_recipe(config, [*overrides, *more], schema).recipe)[index]

    unchecked: list[str] = []
    checked: list[Any] = []
    names = recipe.model_names if isinstance(recipe, EvalRecipe) else []
    for index, own in enumerate(models(recipe)):
        if len(names) > 1:
            console.print(printable(f"Model {index + 1} of {len(names)}: {names[index]}\n"), style="bold cyan")
        found = _evaluation(own, unchecked, gpu) if isinstance(own, EvalRecipe) else _training(own, unchecked, gpu)
        if gpu and not problems:
            _judge_fit(own, partial(load, index), found, gpu, unchecked)
        checked.append(found)
    if len(names) > 1 and all(found.prompts for found in checked):
        with checked[0].attempt():
            _section("The comparison", [f"{len(shared_rows(checked, names)):,} rows can be used with every model"])
    _section("Accepted, with no effect here", hints)
    _section("Not checked", list(dict.fromkeys([text for found in checked for text in found.unreachable] + unchecked)))
    if problems := problems + list(dict.fromkeys(problem for found in checked for problem in found.problems)):
        raise ConfigError(problems)
    console.print("No problems found.", style="bold green")


def _judge_fit(
    recipe: AnyRecipe, load: Callable[[list[str]], AnyRecipe], found: Preflight, gpu: GPU, unchecked: list[str]
) -> None:
    """Say that the recipe fits, or record as a problem that it does not, with what would make it fit."""
    policy = recipe.as_policy() if isinstance(recipe, EvalRecipe) else recipe.policy
    if (folder := Path(policy.model_name).expanduser()).is_dir() and not weight_files(folder):
        # The config alone is enough for this question, so the rest of the model need not be on this machine.
        absent = re.compile(rf"{re.escape(policy.model_name)}( has neither| holds no tokenizer|: its tokenizer cannot)")
        unchecked += filter(absent.search, found.problems)
        found.problems = [problem for problem in found.problems if not absent.search(problem)]
    if not (found.config and found.workers) or quirks.untrainable(found.config):
        if not found.problems:
            found.problems += [f"whether the recipe fits {gpu.name} cannot be told without the model's config"]
        return
    if any(getattr(env, "model_name", None) for env in getattr(recipe, "env", {}).values()):
        unchecked.append("the memory of reward models")
    with found.attempt():
        phase, size = max(fit.needs(recipe, found.config).items(), key=lambda item: item[1])
        amounts = f"{phase} needs {size / GIB:.1f} GiB of its {gpu.memory / GIB:.1f} GiB"
        amounts += ", in float32 since it has no bf16" * (not gpu.has_bf16 and policy.precision == "float32")
        if size <= gpu.memory:
            console.print(f"The recipe fits {gpu.name}: {amounts}.\n", style="bold green")
        else:
            remedy = fit.advice(lambda more: _as_it_runs(load(more), found), found.config, gpu, _problems_of)
            found.problems.append(f"the recipe does not fit {gpu.name}: {amounts}. {remedy}")


def _as_it_runs(recipe: AnyRecipe, found: Preflight) -> AnyRecipe:
    """Add the settings that `preflight` takes from a checkpoint that is resumed, or an adapter that is continued."""
    if not isinstance(recipe, EvalRecipe) and found.config:
        follow_checkpoint(recipe)
        follow_adapter(found, recipe, found.config)
    return recipe


def _problems_of(recipe: AnyRecipe) -> list[str]:
    return (eval_preflight(recipe) if isinstance(recipe, EvalRecipe) else preflight(recipe)).problems


def _training(recipe: Recipe, unchecked: list[str], gpu: GPU | None) -> Preflight:
    found = preflight(recipe)
    if found.config is None:
        unchecked.append("the layout against the model's heads, and memory, which need the model's config")
    if found.data is None:
        unchecked.append(_UNREAD_ROWS)

    if found.workers:
        _section("A step", _step(recipe, found, found.workers))
    if found.config and not quirks.untrainable(found.config):
        tp, on_megatron = recipe.policy.parallelism.tensor_parallel_size, recipe.policy.megatron_cfg.enabled
        _section("Model quirks", quirks.describe(found.config, tp, on_megatron))
    if found.data and found.tokenizer is not None:
        with found.attempt():
            _section("Training data", describe(found.data.train, found.tokenizer))
            for name, dataset in found.data.validation.items():
                _section(f"Validation data ({name})", describe(dataset, found.tokenizer, samples=0))
    if (config := found.config) and (workers := found.workers) and not quirks.untrainable(config):
        with found.attempt():
            _memory("training", recipe.cluster, partial(worker_memory, recipe, config, workers), unchecked, gpu)
    return found


def _evaluation(recipe: EvalRecipe, unchecked: list[str], gpu: GPU | None) -> Preflight:
    found = eval_preflight(recipe)
    if found.workers:
        _section("The evaluation", [plan(recipe, found.workers.generation_workers)])
    if found.prompts and found.tokenizer is not None:
        _section("Data", describe(found.prompts, found.tokenizer))
    else:
        unchecked.append(_UNREAD_ROWS)
    if found.model:
        found.config = found.model.config
        _memory("generation", recipe.cluster, partial(engine_memory, recipe, found.model), unchecked, gpu)
    else:
        unchecked.append("memory, which needs the model's config")
    return found


def _section(title: str, lines: Sequence[str] | Iterator[str]) -> None:
    if lines := list(lines):
        console.print(title, style="bold")
        console.print("".join(f"  {printable(line)}\n" for line in lines))


def _step(recipe: Recipe, found: Preflight, workers: Placement) -> Iterator[str]:
    policy = recipe.policy
    if isinstance(recipe, RolloutRecipe):
        cfg, samples, updates = recipe.loop, recipe.samples_per_step, max(1, recipe.updates_per_step)
        new = f", {policy.generation.max_new_tokens} of them new" if policy.generation.max_new_tokens else ""
        where = "the training workers" if workers.colocated else f"{workers.generation_workers} separate worker(s)"
        where += f", {recipe.steps_ahead} step(s) ahead of training" * bool(recipe.steps_ahead)
        yield (
            f"Generate {cfg.num_prompts_per_step} prompts × {cfg.num_generations_per_prompt} = {samples} samples of "
            f"at most {policy.max_total_sequence_length} tokens{new}, on {where}"
        )
        if updates > 1 or getattr(recipe, "needs_prev_logprobs", False):
            yield "Compute the policy's log-probs"
        epochs = getattr(cfg, "ppo_epochs", 1)
        work = f"{updates} optimizer step(s) of {samples * epochs // updates or samples} samples"
        work += f", in {epochs} passes over the rollout" * (epochs > 1)
    else:
        work = f"1 optimizer step of {recipe.examples_per_step} {recipe.example_kind}s"
    for teacher in recipe.teacher_models.values():
        what = "log-probs" if recipe.method == "opd" else "top-k"
        yield f"Compute the {what} of {teacher.model_name}, on {ParallelDims.of(teacher, workers.training_workers)}"
    if recipe.uses_reference:
        yield "Compute the reference model's log-probs"
    for key, name in recipe.functions.items():
        weight = recipe.loss_fn.reference_policy_kl_penalty if isinstance(recipe, RewardRecipe) else 0
        yield f"Call {key}={name}" + f", and add a KL penalty of {weight:g}" * bool(weight and "loss_fn" in key)
    budget = MicroBatchBudget.of(policy, gradient=True)
    micro = f"{budget.tokens} tokens" if math.isfinite(budget.tokens) else f"{budget.units} sample(s) or pair(s)"
    layout = ParallelDims.of(policy, workers.training_workers)
    if automatic := expected_device(recipe.cluster) != "cpu" and is_automatic(policy, found.config, gradient=True):
        micro = f"{MOST_TOKENS * layout.cp} tokens"
    yield f"Take {work}, in micro-batches of at most {micro}, on {layout}"
    if warm_up := getattr(recipe.loop, "policy_training_start_step", 0):
        yield f"In the first {warm_up} step(s), train only the value model"
    if automatic:
        yield "Size them from the GPU's free memory; the estimate below is for the least, which is one sample or pair"
    if found.sampler and (total := total_steps(recipe, found.sampler.total_batches)) is not None:
        yield f"The run takes at most {total:,} steps"


def _memory(
    role: str, cluster: ClusterConfig, estimate: Callable[..., dict[str, int]], unchecked: list[str], gpu: GPU | None
) -> None:
    elsewhere = cluster.num_nodes > 1 or ray_address() is not None
    on_gpus = (kind := expected_device(cluster)) != "cpu"
    elsewhere |= on_gpus and devices.count(kind) < cluster.gpus_per_node
    parts = estimate(on_gpus=on_gpus)
    total = sum(parts.values())
    lines = [f"{size / GIB:7.2f} GiB  {name}" for name, size in [*parts.items(), ("in all", total)]]
    if gpu:
        lines.append(f"{gpu.memory / GIB:7.2f} GiB  is what {gpu.name} has")
    elif elsewhere:
        unchecked.append(f"that the cluster has {cluster.num_nodes} × {cluster.gpus_per_node} devices with this memory")
    else:
        share = psutil.virtual_memory().total / cluster.gpus_per_node
        room = torch.accelerator.get_memory_info()[1] if on_gpus else share
        advice = f"; {_TO_SAVE_MEMORY[role]}" if total > room else ""
        lines.append(f"{room / GIB:7.2f} GiB  is what this machine has for each{advice}")
    _section(f"Estimated memory of a {role} worker on a {'GPU' if on_gpus else 'CPU'}, at the longest samples", lines)
