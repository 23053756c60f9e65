"""Translates the recipe's `trtllm_cfg` and `trtllm_kwargs` into TensorRT-LLM's arguments."""

from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan

_FIXED = ("model", "dtype", "max_seq_len", "enable_sleep", "orchestrator_type", "pipeline_parallel_size")


def plan(setting: EngineContext) -> EnginePlan:
    """Return how to run TensorRT-LLM for this recipe, with any problems that prevent it."""
    cfg, kwargs = setting.policy.generation.trtllm_cfg, dict(setting.policy.generation.trtllm_kwargs)
    tp, key = cfg.tensor_parallel_size, "trtllm_cfg.tensor_parallel_size"
    options = {
        "tensor_parallel_size": tp,
        "moe_expert_parallel_size": cfg.moe_expert_parallel_size,
        "moe_tensor_parallel_size": cfg.moe_tensor_parallel_size,
        "max_batch_size": cfg.max_batch_size,
        "max_num_tokens": cfg.max_num_tokens,
        "load_format": setting.load_format(kwargs.pop("load_format", None)),
        "skip_tokenizer_init": True,
    }
    problems = [
        *setting.layout_problems(key, tp, key, tp),
        *setting.half_precision_problems("TensorRT-LLM", cfg.precision),
        *setting.overridden("trtllm_kwargs", kwargs, options | dict.fromkeys(_FIXED)),
    ]
    if setting.device != "cuda":
        problems.append(
            f"{setting.key}.backend=trtllm needs an NVIDIA GPU, and the workers are on a CPU; "
            f"override with {setting.key}.backend=builtin"
        )
    if setting.pool.workers_per_node < tp <= setting.pool.size:
        problems.append(f"{setting.key}.{key}={tp} spans nodes; use at most {setting.pool.workers_per_node}")
    if setting.policy.hf_config_overrides:
        problems.append(f"TensorRT-LLM takes no hf_config_overrides; override with {setting.key}.backend=vllm")
    cache = {"free_gpu_memory_fraction": cfg.gpu_memory_utilization} | (kwargs.get("kv_cache_config") or {})
    return EnginePlan(
        title="TensorRT-LLM",
        engine="nemo_rl.generation.engines.trtllm.engine.TrtllmEngine",
        extra="trtllm",
        size=tp,
        precision=cfg.precision,
        max_length=cfg.max_model_len,
        filters=False,
        tempers=False,
        options=options | kwargs | {"kv_cache_config": cache},
        variables={"TRTLLM_NO_USAGE_STATS": "1"},
        problems=problems,
    )
