"""Translates the recipe's `sglang_cfg` and `sglang_kwargs` into SGLang's server arguments."""

from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan

_FIXED = ("model_path", "dtype", "context_length", "enable_memory_saver", "custom_weight_loader", "dp_size", "nnodes")
# Their loaders work only once, or only on all tensors at once, or pass over tensors that transformers has.
_NO_REFIT = "emu3 got_ocr2 laguna llama4_text minicpm3 mllama zaya"


def plan(setting: EngineContext) -> EnginePlan:
    """Return how to run SGLang for this recipe, with any problems that prevent it."""
    cfg, kwargs = setting.policy.generation.sglang_cfg, setting.policy.generation.sglang_kwargs
    options = {
        "tp_size": cfg.tp_size,
        "pp_size": cfg.pp_size,
        "ep_size": cfg.ep_size,
        "mem_fraction_static": cfg.mem_fraction_static,
        "max_running_requests": cfg.max_running_requests,
        "disable_cuda_graph": cfg.disable_cuda_graph,
        "load_format": setting.load_format(cfg.load_format),
        "sampling_backend": "pytorch",  # the others take no seeds
        "incremental_streaming_output": True,
        "skip_tokenizer_init": True,
        "enable_multimodal": False,
    }
    size = cfg.tp_size * cfg.pp_size
    problems = [
        *setting.layout_problems("sglang_cfg.tp_size × pp_size", size, "sglang_cfg.tp_size", cfg.tp_size),
        *setting.half_precision_problems("SGLang", cfg.dtype),
        *setting.family_problems("SGLang", _NO_REFIT),
        *setting.overridden("sglang_kwargs", kwargs, options | dict.fromkeys(_FIXED)),
    ]
    if cfg.tp_size % cfg.ep_size:
        problems.append(f"{setting.key}.sglang_cfg.ep_size={cfg.ep_size} must divide tp_size={cfg.tp_size}")
    variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1", "SGLANG_BLOCK_NONZERO_RANK_CHILDREN": "0"}
    if setting.device == "cpu":
        variables |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "SGLANG_NCCL_SO_PATH": "none.so"}
    return EnginePlan(
        title="SGLang",
        engine="nemo_rl.generation.engines.sglang.engine.SglangEngine",
        extra="sglang",
        size=size,
        precision=cfg.dtype,
        max_length=cfg.context_length,
        filters=False,
        options=options | kwargs,
        variables=variables,
        problems=problems,
    )
