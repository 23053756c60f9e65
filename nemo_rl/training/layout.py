"""Checks that the workers, the model and the back end allow a recipe's parallel layout."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.models import quirks
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.training.registry import backend_of


def problems(
    policy: PolicyConfig, workers: int, config: PreTrainedConfig | None, device_type: str | None = None
) -> list[str]:
    """List what is wrong with the layout or unsupported by the back end. Without `config`, fewer checks run."""
    try:
        own = list(backend_of(policy).problems(policy, config, device_type))
    except UserError as error:
        own = [str(error)]
    return [
        *_arithmetic(policy, workers),
        *_for_images(policy),
        *_for_the_base(policy, config),
        *(_against_model(policy, config) if config else ()),
        *own,
    ]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _arithmetic(policy: PolicyConfig, workers: int) -> Iterator[str]:
    cfg, layout = policy.parallelism, ParallelDims.of(policy, workers)
    per_replica = layout.tp * layout.cp * layout.pp
    if cfg.custom_parallel_plan and layout.tp > 1 and (layout.pp > 1 or cfg.lora_cfg.enabled):
        yield f"{policy.key('custom_parallel_plan')} cannot go with PP or LoRA; the built-in plan (null) can"
    if workers % per_replica:
        (section, tp), (_, pp) = (policy.key(f"{kind}_parallel_size").rsplit(".", 1) for kind in ("tensor", "pipeline"))
        yield (
            f"{section}: {tp}={layout.tp} × context_parallel_size={layout.cp} × {pp}={layout.pp} "
            f"needs a multiple of {per_replica} training workers, and `cluster` gives {workers}; "
            "change these sizes or cluster.gpus_per_node"
        )
        return
    if cfg.dp_replicate_size not in (sizes := divisors(layout.dp)[:-1] or [1]):
        yield (
            f"{policy.key('dp_replicate_size')}={cfg.dp_replicate_size} must divide the {layout.dp} data-parallel "
            f"workers into groups of two or more; use one of {sizes}"
        )
    if cfg.expert_parallel_size not in (sizes := divisors(workers // layout.pp)):
        yield (
            f"{policy.key('expert_parallel_size')}={cfg.expert_parallel_size} does not divide the "
            f"{workers // layout.pp} workers of a pipeline stage; use one of {sizes}"
        )


def _for_images(policy: PolicyConfig) -> Iterator[str]:
    cfg = policy.parallelism
    if policy.is_vlm and (policy.megatron_cfg.enabled or policy.trainer):
        fix = f"{policy.key('trainer')}=null" if policy.trainer else f"{policy.key('megatron_cfg')}.enabled=false"
        yield f"images are not passed to {policy.trainer or 'Megatron'}; train on Automodel, with {fix}"
    alone = policy.is_vlm and not cfg.lora_cfg.enabled and cfg.pipeline_parallel_size == 1
    if cfg.automodel_kwargs.freeze_config.freeze_language_model and not alone:
        yield (
            f"{policy.key('automodel_kwargs')}.freeze_config.freeze_language_model=true needs is_vlm=true, and "
            "cannot go with LoRA or PP; set it to false"
        )


def _for_the_base(policy: PolicyConfig, config: PreTrainedConfig | None) -> Iterator[str]:
    cfg, key = policy.parallelism, f"{policy.key('dtensor_cfg')}.lora_cfg.base_precision"
    if not cfg.lora_cfg.enabled:
        return
    precision = policy.dtensor_cfg.lora_cfg.base_precision
    if not policy.on_automodel and precision not in (None, policy.precision):
        yield (
            f"{key}={precision}, but {policy.trainer or 'Megatron'} stores the frozen weights as it computes; "
            "set it to null, or train on Automodel"
        )
    in_nf4 = BaseStorage.of(policy, config, torch.float32).in_nf4 if config else precision == "nf4"
    if policy.on_automodel and in_nf4 and cfg.tensor_parallel_size > 1:
        yield (
            f"{policy.key('tensor_parallel_size')}={cfg.tensor_parallel_size} cannot divide frozen weights that are "
            f"packed in nf4; set it to 1, since FSDP2 shards them anyway, or set {key}=bfloat16"
        )


def _against_model(policy: PolicyConfig, config: PreTrainedConfig) -> Iterator[str]:
    cfg, key = policy.parallelism, policy.key
    tp, cp, pp = cfg.tensor_parallel_size, cfg.context_parallel_size, cfg.pipeline_parallel_size
    heads, kv_heads = quirks.heads(config)
    name, on_megatron = f"`{config.model_type}`", policy.megatron_cfg.enabled

    sizes = [size for size in divisors(heads) if kv_heads % size == 0 or size % kv_heads == 0]
    if not quirks.supports_packing(config, on_megatron) and max(tp, cp, pp) > 1:
        yield f"{key('dtensor_cfg')}: {name} cannot use the flat token layout, which TP, CP and PP need; set them to 1"
    elif tp not in sizes and not cfg.custom_parallel_plan:
        yield (
            f"{key('tensor_parallel_size')}={tp} does not divide the model's {heads} attention heads and "
            f"{kv_heads} KV heads; use one of {sizes}, or context_parallel_size, which takes any number of heads"
        )
    elif cfg.context_parallel_attention == "ulysses" and heads % (tp * cp):
        yield (
            f"{key('context_parallel_attention')}=ulysses needs TP × CP = {tp * cp} to divide the model's {heads} "
            "attention heads; use `ring`"
        )
    per_layer_inputs = quirks.setting(config, "hidden_size_per_layer_input")
    if cfg.sequence_parallel and tp > 1 and (per_layer_inputs or not (on_megatron or quirks.is_attention_only(config))):
        yield f"{key('sequence_parallel')}=true does not work with the layers of {name}; use context_parallel_size"
    deep_images = policy.is_vlm and config.model_type.startswith("qwen3_vl")
    if pp > 1 and (per_layer_inputs or deep_images or quirks.setting(config, "num_kv_shared_layers")):
        yield f"{key('pipeline_parallel_size')}={pp}: the layers of {name} share more than hidden states; set it to 1"
    if pp > (layers := quirks.setting(config, "num_hidden_layers", "num_layers") or 1):
        yield f"{key('pipeline_parallel_size')}={pp} is more than the model's {layers} layers; use at most {layers}"
    experts = quirks.experts(config)
    if cfg.expert_parallel_size not in (sizes := divisors(experts or 1)):
        yield (
            f"{key('expert_parallel_size')}={cfg.expert_parallel_size} does not divide the model's {experts} "
            f"experts; use one of {sizes}"
        )
    if policy.router_replay.enabled and not (experts and quirks.supports_packing(config, on_megatron)):
        yield f"{key('router_replay')}.enabled=true, but {name} has no router that can be replayed; set it to false"
    if (limit := quirks.fixed_rope_limit(config)) and policy.max_total_sequence_length > limit:
        yield (
            f"{key('max_total_sequence_length')}={policy.max_total_sequence_length}: past {limit} tokens, {name} "
            f"scales its rotary frequencies by a pass's longest sample, so packing would change results; use {limit}"
        )
