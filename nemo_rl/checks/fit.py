"""`nemo-rl check --gpu`: whether a recipe fits a GPU that need not be here, and the cheapest overrides if not."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel
from transformers import PreTrainedConfig

from nemo_rl.checks.gpus import GIB, GPU
from nemo_rl.cluster import placement
from nemo_rl.config.loading import AnyRecipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import RolloutRecipe
from nemo_rl.errors import UserError
from nemo_rl.generation import registry as engines
from nemo_rl.generation.engines.builtin.memory import least_cache_bytes, token_bytes
from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan
from nemo_rl.preflight.memory_estimate import RUNTIME_BYTES, expected_dtype, worker_memory
from nemo_rl.preflight.recipe import colocation
from nemo_rl.training import layout, memory_estimate, optimizer

_SHORTEST, _SMALL_CHUNK = 512, 256
# The key by which each hosted engine is limited to a share of the GPU.
_SHARES = {"vllm": "gpu_memory_utilization", "sglang": "mem_fraction_static"}


@dataclass(frozen=True)
class Remedy:
    """Overrides that may save memory, and what they cost. `offloads` says that they move it to the host."""

    overrides: tuple[str, ...]
    cost: str
    offloads: bool = False


def on_gpu[R: AnyRecipe](recipe: R, gpu: GPU) -> R:
    """Change a recipe, in place, to what a run would make of it on this GPU."""
    recipe.cluster.device = "cuda"
    samples, policy = isinstance(recipe, EvalRecipe | RolloutRecipe), _policy(recipe)
    if samples and policy.generation.vllm_cfg.precision == "fp8" and not gpu.has_fp8:
        key = f"{policy.key('generation')}.vllm_cfg.precision"
        raise UserError(f"{key}=fp8, but {gpu.name} does not multiply in FP8; override with {key}=bfloat16")
    if not gpu.has_bf16 and isinstance(recipe, EvalRecipe):
        recipe.generation.precision = "float32" if (own := recipe.as_policy().precision) == "auto" else own
    elif not gpu.has_bf16:
        for section in (own for own in _sections(recipe) if isinstance(own, PolicyConfig)):
            # The other models inherit a precision that they leave out.
            if section.precision == "auto" and (section is _policy(recipe) or "precision" in section.model_fields_set):
                section.precision = "float32"
    return recipe


def _sections(node: Any) -> Iterator[Any]:
    for _, value in node:
        yield from (own for own in (value if isinstance(value, list) else [value]) if isinstance(own, BaseModel))


def _policy(recipe: AnyRecipe) -> PolicyConfig:
    return recipe.as_policy() if isinstance(recipe, EvalRecipe) else recipe.policy


def _workers(recipe: AnyRecipe) -> placement.Placement:
    return placement.plan(recipe.cluster, None if isinstance(recipe, EvalRecipe) else colocation(recipe))


def _engine(recipe: AnyRecipe, config: PreTrainedConfig) -> EngineContext | None:
    samples = isinstance(recipe, EvalRecipe | RolloutRecipe)
    return EngineContext(_policy(recipe), config, "cuda", _workers(recipe).generation) if samples else None


def needs(recipe: AnyRecipe, config: PreTrainedConfig) -> dict[str, int]:
    """Return the bytes of a GPU that each phase of the recipe needs. No two phases have a GPU at the same time."""
    found, workers = {}, _workers(recipe)
    if not isinstance(recipe, EvalRecipe):
        found["training"] = sum(worker_memory(recipe, config, workers, on_gpus=True).values())
    if not (setting := _engine(recipe, config)):
        return found
    policy, hosted = setting.policy, engines.plan(setting)
    if hosted:
        settings = {"model_name": policy.model_name, "precision": hosted.precision or policy.precision}
        plain = PolicyConfig.model_validate(settings)  # it holds the whole model, with any adapter merged in
        dtype = expected_dtype(plain, on_gpus=True)
        size = memory_estimate.engine_bytes(plain, config, dtype, shared=False)
        size -= hosted.fp8.elements if hosted.fp8 else 0  # one byte each, not two
        cached = torch.float8_e4m3fn if hosted.options.get("kv_cache_dtype", "").startswith("fp8") else dtype
        size += (hosted.max_length or policy.max_total_sequence_length) * token_bytes(config, cached)
        found[hosted.title] = round((RUNTIME_BYTES + size / hosted.size) / _share(hosted))
    elif not (found and workers.colocated):  # or the estimate of training has it
        dtype = expected_dtype(policy, on_gpus=True)
        size = memory_estimate.engine_bytes(policy, config, dtype, shared=False)
        found["generation"] = RUNTIME_BYTES + size + least_cache_bytes(policy, config, dtype)
    return found


def _share(hosted: EnginePlan) -> float:
    return hosted.options.get(_SHARES.get(hosted.extra or "", "")) or 1.0


def _remedies(recipe: AnyRecipe, config: PreTrainedConfig, gpu: GPU) -> Iterator[Remedy]:
    """Yield the remedies that may apply, from the cheapest. Those that change no result come first."""
    policy, trains = _policy(recipe), not isinstance(recipe, EvalRecipe)
    key, cfg, generation = policy.key, policy.parallelism, policy.key("generation")
    budgets = [name for name in ("sequence_packing", "dynamic_batching") if getattr(policy, name).train_mb_tokens]
    smaller = [f"{key(name)}.train_mb_tokens={policy.max_total_sequence_length}" for name in budgets]
    if smaller := smaller + [f"{key('train_micro_batch_size')}=1"] * (policy.train_micro_batch_size > 1):
        yield Remedy(tuple(smaller), "smaller micro-batches: the same results")
    hosted = engines.plan(setting) if (setting := _engine(recipe, config)) else None
    if setting and "kv_cache_gb" in policy.generation.builtin_cfg.model_fields_set:
        size = 2 * policy.max_total_sequence_length * token_bytes(config, expected_dtype(policy, on_gpus=True)) / GIB
        cache = f"{generation}.builtin_cfg.kv_cache_gb={math.ceil(10 * size) / 10 or 0.1}"
        yield Remedy((cache,), "fewer samples decode at once: the same results, but slower")
    if hosted and hosted.extra in _SHARES:
        yield Remedy((f"{generation}.{hosted.extra}_cfg.{_SHARES[hosted.extra]}=0.9",), "more room for the engine")
    offloads = [
        Remedy((f"{key('optimizer')}.cpu_offload=true",), "the optimizer steps on the host: slower", offloads=True),
        Remedy((f"{key('cpu_offload')}=true",), "the weights stay on the host: much slower", offloads=True),
    ]
    if trains:
        yield Remedy((f"{key('logprob_chunk_size')}={_SMALL_CHUNK}",), "fewer logits at once: the same results")
        yield Remedy((f"{key('activation_checkpointing')}=true",), "the same results, about a third slower")
        yield from offloads
    builtin = [Remedy((f"{generation}.backend=builtin",), "the built-in engine samples, and draws other samples")]
    yield from (builtin := builtin * bool(hosted))
    if gpu.has_bf16 and policy.precision == "float32":
        yield Remedy((f"{key('precision')}=bfloat16",), "coarser rounding")
    if trains:
        lora, enable = key("lora_cfg"), (f"{key('lora_cfg')}.enabled=true",) * (not cfg.lora_cfg.enabled)
        adapters = "only adapters are trained, which usually need a higher learning rate; " * bool(enable)
        if policy.optimizer.name == "torch.optim.AdamW":
            yield Remedy((f"{key('optimizer')}.name=bitsandbytes.optim.AdamW8bit",), "the optimizer's state is rounded")
        yield from [Remedy(enable, adapters.removesuffix("; "))] * bool(enable)
        yield Remedy((*enable, f"{lora}.base_precision=bfloat16"), f"{adapters}the frozen weights are in bf16")
        # Before, the offloads may have been too much for the host, and the engine had no base to share.
        yield from (*builtin, *offloads)
        yield Remedy((*enable, f"{lora}.base_precision=nf4"), f"{adapters}the frozen weights are rounded to 4 bits")
        yield from (*builtin, *offloads)
    length = policy.max_total_sequence_length
    while (length := length // 2) >= _SHORTEST:
        yield Remedy((f"{key('max_total_sequence_length')}={length}",), "longer samples are cut or dropped")


def _overrides(remedies: Sequence[Remedy]) -> list[str]:
    """Join the remedies' overrides. Of two for one key, the later is kept."""
    return list({own.partition("=")[0]: own for remedy in remedies for own in remedy.overrides}.values())


def _cheapest(
    remedies: Iterator[Remedy], need: Callable[[list[str]], float], gpu: GPU, host: int
) -> tuple[list[Remedy], float]:
    """Take remedies in turn until the recipe fits, then drop those that it fits without, from the costliest.

    Returns them and what is then needed, which is still too much if nothing fits.
    """
    taken: list[Remedy] = []
    least = need([])
    for remedy in remedies:
        if remedy in taken or (after := need(_overrides([*taken, remedy]))) > least:
            continue
        if remedy.offloads and need(_overrides([own for own in taken if not own.offloads])) - after > host:
            continue
        taken, least = [*taken, remedy], after
        if least <= gpu.memory:
            break
    else:
        return taken, least
    for remedy in reversed(taken[:-1]):
        if (without := need(_overrides(rest := [own for own in taken if own != remedy]))) <= gpu.memory:
            taken, least = rest, without
    return taken, least


def advice(
    load: Callable[[list[str]], AnyRecipe],
    config: PreTrainedConfig,
    gpu: GPU,
    problems_of: Callable[[AnyRecipe], list[str]],
) -> str:
    """Say which overrides make a recipe fit, or that none do.

    `load` builds the recipe for this GPU with further overrides, and `problems_of` makes all the checks of a recipe.
    """
    known: dict[tuple[str, ...], float] = {}

    def need(overrides: list[str]) -> float:
        if (key := tuple(overrides)) not in known:
            try:
                recipe = load(overrides)
                allowed = not overrides or set(_refusals(recipe, config)) <= refused
                known[key] = max(needs(recipe, config).values()) if allowed else math.inf
            except UserError:
                known[key] = math.inf
        return known[key]

    host = max(32 * GIB, 2 * gpu.memory)
    with _silenced():
        refused = set(_refusals(load([]), config))
        taken, least = _cheapest(_remedies(load([]), config, gpu), need, gpu, host)
        overrides = _overrides(taken)
        if least > gpu.memory:
            return (
                f"No overrides make it fit: with all that help, it still needs {least / GIB:.1f} GiB. "
                "Use more GPUs, larger ones or a smaller model."
            )
        if new := sorted({*problems_of(load(overrides))} - {*problems_of(load([]))}):
            return f"No overrides make it fit, since those that would leave this problem: {new[0]}"
        moved = need(_overrides([own for own in taken if not own.offloads])) - least
    costs = dict.fromkeys(cost for remedy in taken for cost in remedy.cost.split("; "))
    lines = [f"With these overrides it needs {least / GIB:.1f} GiB:", f"  {' '.join(overrides)}", "They mean:"]
    lines += [f"  {cost}" for cost in costs]
    lines += [f"  each GPU needs at least {moved / GIB:.0f} GiB more of the host's memory"] * (moved > GIB / 2)
    return "\n".join(lines)


def _refusals(recipe: AnyRecipe, config: PreTrainedConfig) -> Iterator[str]:
    """Yield the problems that a remedy may bring, without reading the data."""
    if setting := _engine(recipe, config):
        yield from engines.problems(setting)
    if not isinstance(recipe, EvalRecipe):
        yield from layout.problems(recipe.policy, _workers(recipe).training_workers, config, "cuda")
        yield from optimizer.problems(recipe.policy)


@contextmanager
def _silenced() -> Iterator[None]:
    """Keep the notices of the recipes that are tried out of the output."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
