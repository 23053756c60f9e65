"""Estimates the peak memory of one training worker, over all the models and the engine that a recipe puts on it."""

from contextlib import suppress
from functools import partial

import torch
from transformers import PreTrainedConfig

from nemo_rl.cluster.placement import Placement
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import PPORecipe, Recipe, RolloutRecipe
from nemo_rl.errors import UserError
from nemo_rl.generation import registry as engines
from nemo_rl.generation.engines.builtin.memory import cache_bytes, least_cache_bytes
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.models import quirks
from nemo_rl.models.loading import compute_dtype
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.preflight.problems import Preflight
from nemo_rl.training import memory_estimate
from nemo_rl.training.heads.logprobs import chunk_tokens
from nemo_rl.training.packing import MicroBatchBudget

# Python with torch, transformers and Automodel imported; a CUDA context with its libraries is of the same order.
RUNTIME_BYTES = 900 << 20
_OFFLOADED = ("frozen weights", "master weights", "gradients", "optimizer state", "reference model")
_DISTILLATION_CHUNKS = 4
"""How many more copies of a chunk of logits distillation's backward pass holds than that of plain log-probs."""


def expected_dtype(policy: PolicyConfig, on_gpus: bool) -> torch.dtype:
    """Return the compute dtype without asking a device. `auto` is taken to be bf16 on any GPU."""
    auto = on_gpus and policy.precision == "auto"
    return torch.bfloat16 if auto else compute_dtype(policy.precision, torch.device("cpu"))


def worker_memory(recipe: Recipe, config: PreTrainedConfig, workers: Placement, *, on_gpus: bool) -> dict[str, int]:
    """Return the bytes on the worker's own device at the peak of a step, by what they hold.

    Micro-batches that size themselves on a GPU are taken at their smallest, which is one longest sample.
    """
    policy, count = recipe.policy, workers.training_workers
    dtype, units = expected_dtype(policy, on_gpus), recipe.examples_per_step
    if isinstance(recipe, RolloutRecipe):
        units = policy.train_global_batch_size or recipe.samples_per_step
    unit = policy.max_total_sequence_length * (2 if "pair" in recipe.example_kind or recipe.method == "kto" else 1)
    budget = MicroBatchBudget.of(policy, gradient=True)
    units = min(budget.units, -(-units // ParallelDims.of(policy, count).dp))
    tokens = int(max(unit, min(budget.tokens, units * unit)))

    estimate = partial(memory_estimate.estimate, on_gpus=on_gpus)
    parts = {"runtime": RUNTIME_BYTES} | estimate(
        policy, config, count, dtype, tokens, reference=recipe.uses_reference, scalar_head=recipe.scalar_head
    )
    if isinstance(recipe, PPORecipe):  # taken to be of the policy's architecture
        value = estimate(recipe.value_model, config, count, dtype, tokens, reference=False, scalar_head=True)
        if not (on_gpus and recipe.value_model.parallelism.cpu_offload):
            parts["value model"] = sum(value.get(name, 0) for name in _OFFLOADED if name != "gradients" or not on_gpus)
    if on_gpus and policy.parallelism.cpu_offload:
        parts = {name: size for name, size in parts.items() if name not in _OFFLOADED}
    for key, teacher in recipe.teacher_models.items():
        with suppress(UserError):  # `preflight` has reported it
            shape, offloaded = Preflight().config_of(teacher), on_gpus and teacher.parallelism.cpu_offload
            sizes = estimate(teacher, shape, count, expected_dtype(teacher, on_gpus), tokens, reference=True)
            parts |= {} if offloaded else {f"the weights of `{key}`": sizes["reference model"]}
    if recipe.teacher_models and recipe.method != "opd":
        layout = ParallelDims.of(policy, count)
        columns = quirks.setting(config, "vocab_size") // layout.tp
        chunk = min(tokens // layout.cp, policy.logprob_chunk_size or chunk_tokens(columns, on_gpus))
        parts["head"] += _DISTILLATION_CHUNKS * 4 * chunk * columns
    setting = EngineContext(policy, config, "cuda" if on_gpus else "cpu", workers.generation)
    # Only the built-in engine counts. The others, which have a plan, free their memory while the policy trains.
    if isinstance(recipe, RolloutRecipe) and workers.colocated and engines.plan(setting) is None:
        if not workers.in_process or engines.needs_own_weights(setting):
            shared = workers.in_process and policy.on_automodel and not policy.parallelism.cpu_offload
            parts["the engine's weights"] = memory_estimate.engine_bytes(policy, config, dtype, shared=shared)
        prompts = -(-recipe.examples_per_step // count)
        cache = cache_bytes(policy, config, dtype, prompts * recipe.loop.num_generations_per_prompt, prompts)
        cache = least_cache_bytes(policy, config, dtype) if on_gpus else cache
        if cache > parts["activations"]:  # the two never exist at once
            del parts["activations"]
            parts["KV cache"] = cache
    return parts
