"""Adds up what a recipe puts on one training worker."""

import torch
from transformers import PreTrainedConfig

from nemo_rl.cluster.placement import Placement
from nemo_rl.config.schema.recipe import PPORecipe, Recipe, RolloutRecipe
from nemo_rl.generation.backends.builtin.memory import cache_bytes
from nemo_rl.models.loading import compute_dtype, skeleton
from nemo_rl.training import memory
from nemo_rl.training.layout import Layout
from nemo_rl.training.packing import Budget

# Python with torch, transformers and Automodel imported; a CUDA context with its libraries is of the same order.
RUNTIME_BYTES = 900 << 20
_OFFLOADED = ("master weights", "gradients", "optimizer state", "reference model")


def worker_memory(recipe: Recipe, config: PreTrainedConfig, workers: Placement, *, on_gpus: bool) -> dict[str, int]:
    """Bytes by purpose at the peak of a step, on the worker's own device."""
    policy, count = recipe.policy, workers.training_workers
    dtype = compute_dtype(policy.precision, torch.device("cpu"))
    if on_gpus and policy.precision == "auto":
        dtype = torch.bfloat16
    units = recipe.examples_per_step
    if isinstance(recipe, RolloutRecipe):
        units = policy.train_global_batch_size or recipe.samples_per_step
    unit = policy.max_total_sequence_length * (2 if "pair" in recipe.example_kind else 1)
    budget = Budget.of(policy, gradient=True)
    units = min(budget.units, -(-units // Layout.of(policy, count).dp))
    tokens = int(max(unit, min(budget.tokens, units * unit)))

    parts = {"runtime": RUNTIME_BYTES} | memory.estimate(
        policy, config, count, dtype, tokens, reference=recipe.uses_reference, scalar_head=recipe.scalar_head
    )
    if isinstance(recipe, PPORecipe):  # taken to be of the policy's architecture
        value = memory.estimate(recipe.value_model, config, count, dtype, tokens, reference=False, scalar_head=True)
        parts["value model"] = sum(value.get(name, 0) for name in _OFFLOADED if name != "gradients")
    if on_gpus and policy.parallelism.cpu_offload:
        parts = {name: size for name, size in parts.items() if name not in _OFFLOADED}
    hosted = policy.generation.backend not in ("builtin", None if on_gpus else "auto")
    if isinstance(recipe, RolloutRecipe) and workers.colocated and not hosted:  # a hosted engine sleeps in training
        if not workers.in_process:
            parts["the engine's weights"] = sum(p.numel() for p in skeleton(config).parameters()) * dtype.itemsize
        prompts = -(-recipe.examples_per_step // count)
        cache = cache_bytes(policy, config, dtype, prompts * recipe.loop.num_generations_per_prompt, prompts)
        if cache > parts["activations"]:  # the two never exist at once
            del parts["activations"]
            parts["KV cache"] = cache
    return parts
