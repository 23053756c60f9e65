"""Translates the recipe's `vllm_cfg` and `vllm_kwargs` into vLLM's engine arguments."""

import logging
from functools import cache

from nemo_rl.generation.engines.vllm.fp8_plan import with_fp8
from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan
from nemo_rl.models import quirks

_FIXED = ("model", "dtype", "max_model_len", "enable_sleep_mode", "worker_extension_cls", "data_parallel_size")
# vLLM builds these as encoders, with a pooler that the trainer's model lacks.
_NO_REFIT = "bert camembert data2vec-text ernie roberta roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl xmod"
_NO_REFIT += " minimax_m2"  # the hooks of vLLM's reload fail on the loader of its q and k norms
# vLLM gives their head its bias only on finding one in the files. After a dummy start, a refit's bias is dropped.
_BIAS_FROM_FILES = ("bert-generation", "ctrl", "electra", "modernbert-decoder", "phi")


@cache  # a run makes its plan several times
def _announce_experts(key: str, asked: int, tp: int) -> None:
    """Warn that expert parallelism is taken to be the tensor-parallel size.

    More would need vLLM's data parallelism, whose replicas must all step and be refitted together.
    """
    logging.getLogger(__name__).warning(
        f"{key}.vllm_cfg.expert_parallel_size={asked} is taken as {tp}, the tensor_parallel_size. The "
        f"model is the same, but each worker holds {asked / tp:g} times as many experts; "
        "if they do not fit, raise tensor_parallel_size."
    )


def plan(setting: EngineContext) -> EnginePlan:
    """Return how to run vLLM for this recipe, with any problems that prevent it."""
    policy = setting.policy
    cfg, kwargs = policy.generation.vllm_cfg, policy.generation.vllm_kwargs
    tp, size = cfg.tensor_parallel_size, cfg.tensor_parallel_size * cfg.pipeline_parallel_size
    spans_nodes = size > setting.pool.workers_per_node
    executor = cfg.distributed_executor_backend or ("external_launcher" if spans_nodes else "mp" if size > 1 else "uni")
    family = setting.config and setting.config.model_type
    options = {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": cfg.pipeline_parallel_size,
        "enable_expert_parallel": min(cfg.expert_parallel_size, tp) > 1,
        "distributed_executor_backend": executor,
        "gpu_memory_utilization": cfg.gpu_memory_utilization,
        "enforce_eager": cfg.enforce_eager or setting.device == "cpu",
        "enable_prefix_caching": cfg.enable_prefix_caching,
        "load_format": setting.load_format(cfg.load_format or ("auto" if family in _BIAS_FROM_FILES else None)),
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # the model's own sampling defaults and end tokens must not apply
        "skip_tokenizer_init": not policy.is_vlm,  # vLLM's processor needs it, to size the memory for images
        "language_model_only": not policy.is_vlm,
        "mm_device_do_normalize": False,  # the pixels arrive already normalised, as for the trainer
    }
    if cfg.kv_cache_dtype != "auto":
        options["kv_cache_dtype"] = cfg.kv_cache_dtype
    for_images = {
        "tokenizer": policy.tokenizer.name or policy.model_name,
        "mm_processor_kwargs": policy.tokenizer.processor_kwargs,
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        "mm_processor_cache_gb": 0,
    }
    # vLLM does not start unless its cache holds a recurrent state for each sample of a full batch.
    recurrent = setting.config and quirks.model_class(setting.config)._is_stateful
    defaults = (for_images if policy.is_vlm else {}) | ({"max_num_seqs": 256} if recurrent else {})
    keys = "vllm_cfg.tensor_parallel_size × pipeline_parallel_size"
    problems = [
        *setting.layout_problems(keys, size, "vllm_cfg.tensor_parallel_size", tp),
        *setting.family_problems("vLLM", _NO_REFIT),
        *setting.overridden("vllm_kwargs", kwargs, options | dict.fromkeys(_FIXED)),
    ]
    if cfg.expert_parallel_size not in (1, tp):
        _announce_experts(setting.key, cfg.expert_parallel_size, tp)
    for key in ("temperature", "val_temperature"):
        if (value := getattr(setting.policy.generation, key) or 0) > 2:
            problems.append(f"{setting.key}.{key}={value:g} is more than vLLM takes; use at most 2")
    if policy.is_vlm and family == "smolvlm":
        problems.append(
            "vLLM's processor for SmolVLM2 needs `num2words`, which its environment lacks; "
            f"override with {setting.key}.backend=builtin"
        )
    if family in _BIAS_FROM_FILES and options["load_format"] == "dummy":
        problems.append(f"{setting.key}.vllm_cfg.load_format=dummy loses the bias of a `{family}` head; use auto")
    if cfg.kv_cache_dtype != "auto" and setting.device == "cuda" and (cfg.precision or policy.precision) == "float32":
        problems.append(
            f"{setting.key}.vllm_cfg.kv_cache_dtype={cfg.kv_cache_dtype} has no kernels in float32; "
            f"override with {setting.key}.vllm_cfg.precision=bfloat16"
        )
    if spans_nodes and executor == "mp":
        problems.append(
            f"{setting.key}.vllm_cfg.distributed_executor_backend=mp cannot span nodes; use external_launcher"
        )
    if executor == "external_launcher" and cfg.pipeline_parallel_size > 1:
        problems.append(
            "vLLM has no pipeline parallelism in SPMD mode, which an engine that spans nodes needs; "
            f"override with {setting.key}.vllm_cfg.pipeline_parallel_size=1"
        )
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    if setting.device == "cpu":
        variables |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        variables["TORCHDYNAMO_DISABLE"] = "1"
    planned = EnginePlan(
        title="vLLM",
        engine="nemo_rl.generation.engines.vllm.engine.VllmEngine",
        extra="vllm",
        size=size,
        processes="worker" if executor == "external_launcher" else "node",
        precision=cfg.precision,
        max_length=cfg.max_model_len,
        takes_images=True,
        takes_bad_words=True,
        options=defaults | options | kwargs,
        variables=variables | {name: str(value) for name, value in (cfg.env_vars or {}).items()},
        problems=problems,
    )
    return with_fp8(planned, setting) if cfg.precision == "fp8" else planned
