"""Chooses the engine that a recipe names, checks that it can run, and builds its `Generator`."""

import logging
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.cluster.venvs.catalogue import unsupported, venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.grpo import AsyncConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.tree import show
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine
from nemo_rl.generation.engines.builtin.worker import BuiltinWorker
from nemo_rl.generation.engines.sglang import plan as sglang
from nemo_rl.generation.engines.trtllm import plan as trtllm
from nemo_rl.generation.engines.vllm import plan as vllm
from nemo_rl.generation.generator import EngineTraits, WorkerGenerator
from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan
from nemo_rl.generation.hosted.serve import SLICE_S
from nemo_rl.generation.hosted.worker import HostedEngineWorker, HostingConfig
from nemo_rl.generation.interface import Generator
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import quantization
from nemo_rl.models.loading import folder_of, load_config
from nemo_rl.models.quirks import is_attention_only
from nemo_rl.models.source import with_tokenizer
from nemo_rl.plugins import load
from nemo_rl.training.interface import Weights

logger = logging.getLogger(__name__)

HOSTED = {"vllm": vllm.plan, "sglang": sglang.plan, "trtllm": trtllm.plan}
_SYNCHRONOUS = AsyncConfig()


def plan(setting: EngineContext) -> EnginePlan | None:
    """How to host the recipe's engine, or None for the built-in one, which runs inside the workers."""
    name = setting.policy.generation.backend
    if name == "auto":
        in_fp8 = setting.policy.generation.vllm_cfg.fp8_setting
        name = "vllm" if in_fp8 or (setting.device == "cuda" and not _suits_builtin(setting)) else "builtin"
    if name == "builtin":
        return None
    if name in HOSTED:
        return HOSTED[name](setting)
    found = load(name, f"{setting.key}.backend")
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise UserError(f"{setting.key}.backend={name} must be a subclass of nemo_rl.generation.engine.Engine")
    file, _, attribute = name.rpartition(":")
    return EnginePlan(found.__name__, f"{Path(file).absolute()}:{attribute}" if file.endswith(".py") else name)


def _suits_builtin(setting: EngineContext) -> bool:
    """Whether a run has one GPU in all, sets no key of vLLM's, and has a model that the paged cache serves."""
    generation = setting.policy.generation
    one_gpu = setting.pool.size == 1 and generation.colocated.enabled
    asks_for_vllm = generation.vllm_cfg.model_fields_set or generation.vllm_kwargs
    return one_gpu and not asks_for_vllm and (setting.config is None or is_attention_only(setting.config))


def problems(setting: EngineContext, asynchrony: AsyncConfig = _SYNCHRONOUS) -> Iterator[str]:
    """Yield a message for each reason why the recipe's engine cannot run on these workers."""
    generation = setting.policy.generation
    if (asked := generation.vllm_cfg.fp8_setting) and generation.backend not in ("auto", "vllm"):
        yield f"{setting.key}.vllm_cfg.{asked}, but only vLLM has FP8; override with {setting.key}.backend=vllm"
    if (hosted := plan(setting)) is None:
        if _recomputes(asynchrony) and setting.config and not is_attention_only(setting.config):
            yield (
                f"for `{setting.config.model_type}`, the built-in engine keeps its cache through a refit in flight; "
                f"set {asynchrony.KEY}.recompute_kv_cache_after_weight_updates=false"
            )
        return
    if hosted.extra and (reason := unsupported(hosted.extra, setting.device)):
        yield reason
    yield from hosted.problems
    reads_files = hosted.options.get("load_format", "dummy") != "dummy"
    if reads_files and setting.config and quantization.formats(folder_of(setting.config)):
        yield (
            f"{setting.policy.key('model_name')}={setting.policy.model_name} is quantised, and {hosted.title} would "
            f"read its files as they are; name its unquantised release, or override with "
            f"{setting.key}.backend=builtin"
        )
    if setting.policy.is_vlm and not hosted.takes_images:
        yield (
            f"{setting.policy.key('is_vlm')}=true, but images are not passed to {hosted.title}; "
            f"override with {setting.key}.backend=vllm or builtin"
        )
    if generation.bad_words and not hosted.takes_bad_words:
        yield (
            f"{setting.key}.bad_words={show(generation.bad_words)}, but they are not passed to {hosted.title}; "
            f"override with {setting.key}.bad_words=null, or {setting.key}.backend=vllm or builtin"
        )
    for key, off in {"top_k": None, "top_p": 1.0, "val_top_k": None, "val_top_p": 1.0}.items():
        if not hosted.filters and (value := getattr(generation, key)) not in (None, off):
            yield (
                f"{setting.key}.{key}={value}, but {hosted.title} reports log-probs before that filter; override "
                f"with {setting.key}.{key}={off or 'null'} or {setting.key}.backend=vllm"
            )
    for key in ("temperature", "val_temperature"):
        if not hosted.tempers and (value := getattr(generation, key)) not in (None, 0, 1):
            yield (
                f"{setting.key}.{key}={value}, but {hosted.title} reports log-probs before it; override "
                f"with {setting.key}.{key}=1 or {setting.key}.backend=vllm"
            )


def build_generator(
    policy: PolicyConfig,
    workers: WorkerGroup,
    tokenizer: PreTrainedTokenizerBase,
    cluster: ClusterConfig | None = None,
    *,
    beside: Weights | None = None,
    asynchrony: AsyncConfig = _SYNCHRONOUS,
    interruptible: bool = False,
) -> Generator:
    """Start the engine of `policy.generation.backend` on `workers`. It has no weights until `load_weights`.

    `beside` are the weights of a colocated trainer, which are offloaded for a hosted engine. An `interruptible` or
    asynchronous engine takes requests while it works on others.
    """
    policy = with_tokenizer(policy) if policy.is_vlm else policy  # vLLM reads the image processor itself
    cluster, config = cluster or ClusterConfig(), load_config(policy)
    per_node = min(workers.size, cluster.gpus_per_node) if cluster.num_nodes > 1 else workers.size
    setting = EngineContext(policy, config, workers.device_type, ResourcePool(workers.size // per_node, per_node))
    if found := list(problems(setting, asynchrony)):
        raise UserError("\n".join(found))
    interruptible, recomputes = interruptible or asynchrony.enabled, _recomputes(asynchrony)
    stop, vocabulary = StopRule(policy, config, tokenizer), config.get_text_config().vocab_size
    if (hosted := plan(setting)) is None:
        in_place, local = not needs_own_weights(setting), isinstance(workers, LocalGroup)
        interruptible |= local  # it costs nothing there, while a call to other processes takes milliseconds
        traits = EngineTraits(
            vocabulary,
            interruptible=interruptible,
            takes_images=policy.is_vlm,
            takes_adapters=True,
            reads_in_place=in_place,
        )
        remote = workers.create(BuiltinWorker, policy, config, stop, recomputes, 0.0 if local else SLICE_S)
        return WorkerGenerator(workers, remote, traits, cluster.max_engine_restarts)

    logger.info("Starting %s", hosted.title)
    if hosted.extra and workers.device_type == "cpu":
        logger.warning(
            "On a CPU, %s runs with stand-ins for its kernels, for debugging and rehearsal; "
            f"{setting.key}.backend=builtin is much faster.",
            hosted.title,
        )
    beside_trainer = beside is not None
    if beside:
        beside.offload(keep_weights=False)  # an engine sizes its cache by what is free
    length = min(policy.max_total_sequence_length, hosted.max_length or policy.max_total_sequence_length)
    environment = venv(hosted.extra, workers.device_type) if hosted.extra else None
    hosting = HostingConfig(hosted, environment, policy, config, cluster, length, beside_trainer, recomputes)
    traits = EngineTraits(vocabulary, hosted.size, length, beside_trainer, interruptible, policy.is_vlm)
    remote = workers.create(HostedEngineWorker, hosting, stop)
    remote.call("start", True)
    return WorkerGenerator(workers, remote, traits, cluster.max_engine_restarts)


def needs_own_weights(setting: EngineContext) -> bool:
    """Whether the built-in engine keeps a copy of the weights even beside a trainer in its own process. FSDP moves the
    trainer's at every step, while CUDA graphs and merged weights need them to stay where they are. Under LoRA, only
    the adapter is copied."""
    cfg, paged = setting.policy.generation.builtin_cfg, setting.config is None or is_attention_only(setting.config)
    return setting.device == "cuda" and paged and cfg.use_kernels and (cfg.fuse_layers or not cfg.enforce_eager)


def _recomputes(config: AsyncConfig) -> bool:
    return config.enabled and config.in_flight_weight_updates and config.recompute_kv_cache_after_weight_updates
