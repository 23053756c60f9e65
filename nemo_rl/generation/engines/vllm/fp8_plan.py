"""Chooses the layers that vLLM holds in FP8, and adds to its plan what FP8 weights need."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from transformers import PreTrainedConfig

from nemo_rl.config.schema.engines import VllmConfig
from nemo_rl.generation.hosted.fp8 import BLOCK, FP8Weights
from nemo_rl.generation.hosted.names import PublishedNames
from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan
from nemo_rl.models import files, quirks
from nemo_rl.models.loading import skeleton

FAMILIES = (
    "deepseek_v2 deepseek_v3 gemma2 gemma3 gemma3_text glm4_moe glm4_moe_lite granite llama mistral mixtral nemotron_h "
    "qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next "
    "qwen3_vl qwen3_vl_moe"
)
"""The model types whose FP8 refit is tested against vLLM's own classes."""

# The routed experts, or a projection of attention or an MLP. Latent attention's small matrices are not among them.
_MATRIX = re.compile(
    r"(?!.*(?:vision|visual))(?P<parent>.*\blayers\.(?P<layer>\d+)\..*?)"
    r"(?:(?P<experts>\bexperts)\..*(?<!bias)|\b(?P<projection>(?:[qkvo]|q_b|gate|up|down)_proj)\.weight)"
)
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_FINEST_EXPERT_BLOCK = 32  # where TP cuts through the experts' blocks, vLLM splits them, down to this size

_warn_once = cache(logging.getLogger(__name__).warning)  # a run makes its plan several times
_known_shapes: dict[str, dict[str, torch.Size]] = {}


def with_fp8(plan: EnginePlan, setting: EngineContext) -> EnginePlan:
    """Return the plan for `precision: fp8`. Whatever is not in FP8 is in bf16."""
    cfg, config = setting.policy.generation.vllm_cfg, setting.config
    problems = [*plan.problems, *_problems(setting)]
    if not config or problems:
        return replace(plan, precision="bfloat16", problems=problems)
    shapes = _stored_shapes(config)
    if not (chosen := _choose(setting, config, shapes)):
        problems.append(
            f"{setting.key}.vllm_cfg.precision=fp8 leaves no layer in FP8: each is kept in bf16 by the recipe, or has "
            f"a size that is no multiple of {BLOCK} at tensor_parallel_size={cfg.tensor_parallel_size}; "
            f"override with {setting.key}.vllm_cfg.precision=bfloat16"
        )
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    quantization["fp8_layers"] = sorted(set(chosen.values()))
    overrides = plan.options.get("hf_overrides", {}) | {"quantization_config": quantization}
    # Set to 1, the first would force DeepGEMM on experts whose blocks it cannot take. By default, the second has vLLM
    # round every weight again, for scales that are powers of two.
    variables = {} if cfg.use_deep_gemm else {"VLLM_USE_DEEP_GEMM": "0"}
    variables["VLLM_USE_DEEP_GEMM_E8M0"] = str(int(cfg.pow2_activation_scaling_factors))
    return replace(
        plan,
        precision="bfloat16",
        options=plan.options | {"hf_overrides": overrides, "load_format": "dummy"},
        variables=variables | plan.variables,
        problems=problems,
        fp8=FP8Weights(frozenset(chosen), sum(shapes[key].numel() for key in chosen), cfg.pow2_weight_scaling_factors),
    )


def _problems(setting: EngineContext) -> Iterator[str]:
    cfg, key = setting.policy.generation.vllm_cfg, f"{setting.key}.vllm_cfg"
    ours = {"quantization": None, "quantization_config": None}
    yield from setting.overridden("vllm_kwargs", setting.policy.generation.vllm_kwargs, ours)
    if setting.config and (family := setting.config.model_type) not in FAMILIES.split():
        yield f"{key}.precision=fp8 is not built for a `{family}` model; override with {key}.precision=bfloat16"
    if cfg.load_format == "auto":
        yield f"with {key}.precision=fp8, vLLM cannot read the model's files; override with {key}.load_format=dummy"
    if cfg.pow2_activation_scaling_factors and not (cfg.use_deep_gemm and cfg.pow2_weight_scaling_factors):
        yield (
            f"{key}.pow2_activation_scaling_factors=true needs DeepGEMM, which then has such scales for the weights "
            f"too; override with {key}.use_deep_gemm=true {key}.pow2_weight_scaling_factors=true"
        )


def _stored_shapes(config: PreTrainedConfig) -> dict[str, torch.Size]:
    """The shape of each tensor of a refit, by its key in the model's files."""
    if (text := config.to_json_string(use_diff=False)) not in _known_shapes:
        with torch.no_grad():
            model = skeleton(config)
            stored = PublishedNames(config, model).convert(files.stored_tensors(model))
        _known_shapes[text] = {key: tensor.shape for key, tensor in stored.items()}
    return _known_shapes[text]


def _choose(setting: EngineContext, config: PreTrainedConfig, shapes: dict[str, torch.Size]) -> dict[str, str]:
    """Map the key of each matrix to quantise to its module. Those that vLLM fuses are taken or left together."""
    cfg, depth = setting.policy.generation.vllm_cfg, quirks.setting(config, "num_hidden_layers")
    words = cfg.quantization_ignored_layer_kws or []
    if unused := [word for word in words if not any(word in key for key in shapes)]:
        _warn_once(f"{setting.key}.vllm_cfg.quantization_ignored_layer_kws: no layer's name has {', '.join(unused)}.")
    layers = range(cfg.num_first_layers_in_bf16, depth - cfg.num_last_layers_in_bf16)
    fused: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_MATRIX.fullmatch, shapes)):
        if int(match["layer"]) in layers:
            name = match["experts"] or match["projection"]
            fused[match["parent"], _FUSED.get(name, name)].append(match)
    chosen, uneven = {}, set()
    for group in fused.values():
        if any(word in match[0] for word in words for match in group):
            continue
        modules = {match[0]: match["parent"] + (match["experts"] or match["projection"]) for match in group}
        if all(_divides(match["projection"], shapes[match[0]], cfg, config) for match in group):
            chosen |= modules
        else:
            uneven |= {re.split(r"layers\.\d+\.", module)[1] for module in modules.values()}
    if chosen and uneven:
        _warn_once(
            f"FP8's blocks of {BLOCK}×{BLOCK} do not divide {', '.join(sorted(uneven))} at "
            f"{setting.key}.vllm_cfg.tensor_parallel_size={cfg.tensor_parallel_size}, so those stay in bf16."
        )
    return chosen


def _divides(projection: str | None, shape: torch.Size, cfg: VllmConfig, config: PreTrainedConfig) -> bool:
    """Whether a projection, or else an expert's matrix, is made of whole blocks on each tensor-parallel rank."""
    (*_, rows, columns), tp = shape, cfg.tensor_parallel_size
    if rows % BLOCK or columns % BLOCK:
        return False
    if projection is None:
        size = quirks.setting(config, "moe_intermediate_size", "intermediate_size")
        return cfg.expert_parallel_size > 1 or size % (tp * _FINEST_EXPERT_BLOCK) == 0
    ranks = min(tp, quirks.heads(config)[1]) if projection in ("k_proj", "v_proj") else tp
    return (columns if projection in ("o_proj", "down_proj") else rows) % (ranks * BLOCK) == 0
