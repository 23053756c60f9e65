"""Estimates a training worker's peak memory from the model's shapes and the parallel layout."""

import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedConfig

from nemo_rl import plugins
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models import lora, quirks
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import decoder_layers, skeleton
from nemo_rl.models.mtp import with_mtp_layers
from nemo_rl.parallel.dims import ParallelDims, uses_ulysses
from nemo_rl.training.heads.logprobs import chunk_tokens
from nemo_rl.training.optimizer import state_bytes

# What the built-in tensor-parallel plan shards, and Megatron's layers.
_SPLIT = re.compile(
    r"((self_attn\.([qkvo]|q_b|kv_b)|mlp\.(gate|up|down)|mixer\.[a-z]+)_proj|embed_tokens|lm_head)\.weight$"
)
LASTING = ("weights", "frozen weights", "master weights", "gradients", "optimizer state")
"""The parts of an estimate that do not depend on the size of the micro-batches."""


def estimate(
    policy: PolicyConfig,
    config: PreTrainedConfig,
    workers: int,
    dtype: torch.dtype,
    tokens: int,
    *,
    reference: bool,
    scalar_head: bool = False,
    on_gpus: bool = False,
    gradient: bool = True,
) -> dict[str, int]:
    """Estimate the fullest worker's memory in bytes, by purpose, for a micro-batch of `tokens` tokens."""
    cfg, layout, size = policy.parallelism, ParallelDims.of(policy, workers), dtype.itemsize
    model = with_mtp_layers(skeleton(config, scalar_head=scalar_head), policy.megatron_cfg.mtp_layers)
    apart, packed = cfg.lora_cfg.enabled and policy.on_automodel, {}  # whether frozen weights have their own precision
    if cfg.lora_cfg.enabled:
        lora.add_adapters(model, cfg.lora_cfg)
    if apart:
        packed = BaseStorage.of(policy, config, dtype).apply(model)
    layers = decoder_layers(model)
    in_layers = {id(parameter) for parameter in layers.parameters()}
    stage_layers = -(-len(layers) // layout.pp)
    shards, ep = layout.dp * layout.cp // cfg.dp_replicate_size, cfg.expert_parallel_size

    stored = trained = layer = root = 0.0  # element counts of this rank's shards, and of what FSDP gathers
    copied = copied_trained = 0.0  # the same if data-parallel workers do not shard the weights
    frozen = frozen_layer = frozen_root = converted = 0.0  # bytes of such weights, and of the most that is converted
    for name, parameter in model.named_parameters():
        expert = ".experts." in name and cfg.expert_parallel_size > 1
        gathered = parameter.numel() / (cfg.expert_parallel_size if expert else layout.tp if _SPLIT.search(name) else 1)
        share = parameter.numel() * layout.pp / workers if expert else gathered / shards
        if apart and not parameter.requires_grad:
            inside, moved = id(parameter) in in_layers, gathered * min(size, parameter.itemsize)
            if inside or layout.pp == 1 or moved > frozen_root:
                frozen += share * parameter.itemsize * (stage_layers / len(layers) if inside else 1)
                frozen_layer += moved / len(layers) * inside
                frozen_root += moved * (not inside)
            if parameter.dtype != dtype and (inside or on_gpus):
                values = gathered * (packed[name].numel() / parameter.numel() if name in packed else 1)
                converted = max(converted, size * values * (1.5 if ".experts." in name else 1))  # with their down_proj
            continue
        if id(parameter) in in_layers:
            layer += gathered / len(layers)
            share *= stage_layers / len(layers)
        elif layout.pp == 1 or gathered > root:  # a stage has the embedding or the head, not both
            root += gathered
        else:
            continue
        stored += share
        trained += share * parameter.requires_grad
        copy = gathered * (stage_layers / len(layers) if id(parameter) in in_layers else 1)
        copied += copy
        copied_trained += copy * parameter.requires_grad

    vocabulary = 0 if scalar_head else quirks.setting(config, "vocab_size") / layout.tp
    chunk = min(tokens / layout.cp, policy.logprob_chunk_size or chunk_tokens(vocabulary, on_gpus))
    trains_head = not scalar_head and model.get_output_embeddings().weight.requires_grad
    head_gradient = 4 * vocabulary * quirks.setting(config, "hidden_size") * trains_head
    automodel = policy.on_automodel
    compiled = on_gpus and cfg.enable_compile and cfg.use_flex_attention and automodel
    per_layer, between = _activations(policy, config, layout, size, compiled)
    per_layer += _dropout_bytes(layers, policy, size) / layout.tp
    kept = stage_layers * (between if cfg.activation_checkpointing else per_layer) * layout.pp  # 1F1B's first stage
    wrapped = workers > 1 or size != 4
    resident = stage_layers if shards == 1 and not cfg.cpu_offload else 2
    gathers_frozen = shards > 1 or cfg.cpu_offload
    parts = {
        "frozen weights": frozen,
        "master weights": 4 * stored,
        "gradients": 4 * trained,
        "optimizer state": state_bytes(policy, on_gpus) * trained,
        "reference model": size * stored * (reference and not cfg.lora_cfg.enabled),
        "gathered weights": wrapped * (size * (root + resident * layer) + 4 * (root + layer) * trained / stored),
        "converted weights": converted + size * _adapted_experts(model, packed) * (1 + gradient) / ep,
        "activations": (kept * gradient + per_layer * (1 + on_gpus)) * tokens / layout.cp,
        "head": 2 * 4 * chunk * vocabulary + head_gradient,  # a block of the fused head is no larger
    }
    parts["gathered weights"] += gathers_frozen * (frozen_root + 2 * frozen_layer)
    shards_weights = plugins.load(policy.trainer, policy.key("trainer")).shards_weights if policy.trainer else automodel
    if not shards_weights:  # only the optimizer's share is divided, as in ZeRO-1
        del parts["gathered weights"]
        parts |= {
            "weights": size * copied,
            "master weights": 4 * trained * (size != 4),
            "gradients": 4 * copied_trained,
        }
        parts["reference model"] *= copied / stored
    if on_gpus and policy.megatron_cfg.enabled:
        for name in ("master weights", "optimizer state"):
            parts[name] *= 1 - policy.offloaded_fraction
    return {name: round(value) for name, value in parts.items() if value}


def engine_bytes(policy: PolicyConfig, config: PreTrainedConfig, dtype: torch.dtype, *, shared: bool) -> int:
    """Return the size of the built-in engine's own weights. A LoRA base that is `shared` is the trainer's."""
    model = skeleton(config)
    if adapted := policy.parallelism.lora_cfg.enabled:
        lora.add_adapters(model, policy.parallelism.lora_cfg)
        BaseStorage.of(policy, config, dtype).apply(model)
    own = (weight for weight in model.parameters() if weight.requires_grad or not (adapted and shared))
    return sum(weight.numel() * min(weight.itemsize, dtype.itemsize) for weight in own)


def _adapted_experts(model: nn.Module, packed: Mapping[str, torch.Size]) -> int:
    """Count the values of the experts that a layer adds its adapters to. That sum, and its gradient, are made whole."""
    by_module: Counter[str] = Counter()
    for name in lora.adapted_parameters(parameters := dict(model.named_parameters())):
        by_module[name.rpartition(".")[0]] += packed.get(name, parameters[name].shape).numel()
    return max(by_module.values(), default=0)


def _dropout_bytes(layers: nn.ModuleList, policy: PolicyConfig, size: int) -> float:
    """Return the bytes per token that LoRA's dropout saves in a layer: its masks, and any changed inputs."""
    adapted = [layer for layer in layers.modules() if hasattr(layer, "lora_A") and policy.dropout]
    pre = policy.parallelism.lora_cfg.dropout_position == "pre"
    widths = (layer.get_parameter("lora_A" if pre else "lora_B").shape[pre] for layer in adapted)
    return sum(widths) * (1 + size * pre) / len(layers)


def _activations(
    policy: PolicyConfig, config: PreTrainedConfig, layout: ParallelDims, size: int, compiled: bool
) -> tuple[float, float]:
    """Return the bytes per token that a layer saves for its backward pass, and those of a layer's input."""
    hidden = quirks.setting(config, "hidden_size")
    head_size = quirks.setting(config, "qk_head_dim") or quirks.head_size(config)  # the first is latent attention's
    heads, kv_heads = quirks.heads(config)
    inner = quirks.mlp_width(config, "intermediate_size", "n_inner") or 4 * hidden
    if quirks.experts(config):
        per_expert = quirks.mlp_width(config, "moe_intermediate_size") or inner
        inner = (per_expert + hidden) * (quirks.setting(config, "num_experts_per_tok", "top_k_experts") or 1)
    family = quirks.text_config(config).model_type
    norms = 4 if family.startswith("gemma") and family != "gemma" else 2
    outside = hidden / (layout.tp if policy.parallelism.sequence_parallel else 1)
    # A Llama norm keeps its input alone, and Gemma's an fp32 copy, its scaled copy and the block's input. Attention
    # keeps queries, keys, values and output. A gated MLP keeps both projections, and an expert two products more.
    attention = 2 * (heads + kv_heads) * head_size * (size + 4 * quirks.has_qk_norms(config))
    fused = not family.startswith("gemma")
    inputs = 2 * hidden * size * (not fused or layout.tp > 1)
    mlp = (4 if quirks.experts(config) else 2) * inner * size
    if compiled:  # The compiler also saves each projection's input, and under ring CP all ranks' keys and values.
        others = 0 if uses_ulysses(policy, config) else layout.cp - 1
        inputs += size * (2 * hidden + 2 * others * max(1, kv_heads / layout.tp) * head_size)
        inputs += 4 * (heads / layout.tp + 4)  # each head's log-sum-exp, and each norm's scale
        mlp += 0 if quirks.experts(config) else inner * size
    return norms * outside * (size if fused else 4 + size) + inputs + (attention + mlp) / layout.tp, outside * size
