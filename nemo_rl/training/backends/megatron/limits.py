"""Finds the settings of a recipe that the Megatron back end cannot honour, without importing Megatron."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from nemo_rl.config.schema.megatron import MegatronConfig, MegatronOptimizerConfig, has_router_bias
from nemo_rl.config.schema.policy import MEGATRON_NAMES, DTensorConfig, PolicyConfig
from nemo_rl.models import mtp, quirks
from nemo_rl.models.remote_code import has_own_code
from nemo_rl.training.optimizer import DEFAULT_LR

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "deepseek_v3", "glm4_moe", "glm4_moe_lite")
FAMILIES += ("gpt_oss", "nemotron_h")
_AUTOMODEL = "train it on Automodel, by setting that key to false"
# The torch optimizers that Megatron has, and the arguments that it can pass on.
_TORCH_OPTIMIZERS = {
    "torch.optim.AdamW": {"lr", "weight_decay", "betas", "eps", "fused", "foreach"},
    "torch.optim.SGD": {"lr", "weight_decay", "momentum", "fused", "foreach"},
}
# Settings that Megatron-Bridge 0.8 would drop without a word.
_UNMAPPED = ("attention_bias", "mlp_bias", "mlp_only_layers", "use_bidirectional_attention")
_MAPPED = {("glm4_moe", "attention_bias"), ("gpt_oss", "attention_bias")}
# A family's settings of which its layers here have only the value of the published models.
_AS_PUBLISHED = {
    "gpt_oss": {"attention_bias": True},
    "nemotron_h": {
        "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2",
        "tie_word_embeddings": False,
        "use_bias": False,
        "use_conv_bias": True,
    },
}


def optimizer_of(policy: PolicyConfig) -> MegatronOptimizerConfig:
    """Return `megatron_cfg.optimizer` if it is set, and otherwise `policy.optimizer` translated into that form."""
    if policy.megatron_cfg.optimizer:
        return policy.megatron_cfg.optimizer
    kwargs, adam = policy.optimizer.kwargs, policy.optimizer.name.endswith("AdamW")
    beta1, beta2 = kwargs.get("betas", (0.9, 0.999))
    return MegatronOptimizerConfig.model_construct(  # torch has checked the values, by its own rules
        optimizer="adam" if adam else "sgd",
        lr=kwargs.get("lr", DEFAULT_LR),
        weight_decay=kwargs.get("weight_decay", 0.01 if adam else 0),
        adam_beta1=beta1,
        adam_beta2=beta2,
        adam_eps=kwargs.get("eps", 1e-8),
        sgd_momentum=kwargs.get("momentum", 0),
        use_distributed_optimizer=adam,
    )


def problems(policy: PolicyConfig, config: PreTrainedConfig | None, device_type: str | None) -> Iterator[str]:
    cfg, key = policy.megatron_cfg, policy.key("megatron_cfg")
    yield from _unread(policy)
    yield from _optimizer(policy)
    yield from _transformer_engine(policy, device_type)
    if policy.router_replay.enabled and cfg.activation_checkpointing and "moe" in (cfg.recompute_modules or ()):
        yield f"{key}.recompute_modules cannot hold `moe` with router_replay; use recompute_granularity=full"
    if config:
        yield from _model(cfg, key, config)
        yield from _router_bias(cfg, key, config)
        yield from _mtp(cfg, key, config)
        yield from _stages(cfg, key, quirks.setting(config, "num_hidden_layers") or 1)


def _unread(policy: PolicyConfig) -> Iterator[str]:
    """Refuse settings under `policy.dtensor_cfg`, which Megatron would otherwise silently ignore."""
    given, plain = policy.dtensor_cfg.model_dump(), DTensorConfig().model_dump()
    given["lora_cfg"], plain["lora_cfg"] = policy.dtensor_cfg.lora_cfg.enabled, False
    for name in given if policy.dtensor_cfg.enabled else ():
        if given[name] != plain[name]:
            instead = f"set {policy.key(name)} instead" if name in MEGATRON_NAMES else "remove it"
            yield (
                f"{policy.key('dtensor_cfg')}.{name} is set, but Megatron does not read it; {instead}, "
                f"or switch the section off with {policy.key('dtensor_cfg')}.enabled=false"
            )


def _optimizer(policy: PolicyConfig) -> Iterator[str]:
    own, schedule, key = policy.megatron_cfg.optimizer, policy.megatron_cfg.scheduler, policy.key("megatron_cfg")
    name, kwargs = policy.optimizer.name, policy.optimizer.kwargs
    if not own and name not in _TORCH_OPTIMIZERS:
        yield f"{policy.key('optimizer')}.name={name} is not one of Megatron's; use {' or '.join(_TORCH_OPTIMIZERS)}"
    elif not own and (others := sorted(kwargs.keys() - _TORCH_OPTIMIZERS[name])):
        yield f"{policy.key('optimizer')}.kwargs.{others[0]} cannot be passed to Megatron's optimizer; remove it"
    if not 0 <= (fraction := policy.offloaded_fraction) <= 1:
        yield f"{key}.optimizer.optimizer_offload_fraction={fraction} is a share of the state; set it between 0 and 1"
    if own and own.optimizer == "sgd" and own.use_distributed_optimizer:
        yield f"{key}.optimizer.optimizer=sgd cannot be sharded; set {key}.optimizer.use_distributed_optimizer=false"
    if not schedule:
        return
    lr = own.lr if own else kwargs.get("lr", DEFAULT_LR)
    lower = {"optimizer.min_lr": own.min_lr if own else 0, "scheduler.lr_warmup_init": schedule.lr_warmup_init}
    used = {
        "optimizer.min_lr": schedule.lr_decay_style != "constant",
        "scheduler.lr_warmup_init": schedule.lr_warmup_iters,
    }
    for setting, value in lower.items():
        if used[setting] and isinstance(lr, int | float) and value > lr:
            yield f"{key}.{setting}={value} is above the learning rate of {lr}; lower it"
    if schedule.lr_decay_style != "constant" and (schedule.lr_decay_iters or 0) <= schedule.lr_warmup_iters:
        yield (
            f"{key}.scheduler.lr_decay_style={schedule.lr_decay_style} needs lr_decay_iters, the step at which the "
            f"decay ends; set it above lr_warmup_iters={schedule.lr_warmup_iters}"
        )


def _transformer_engine(policy: PolicyConfig, device_type: str | None) -> Iterator[str]:
    cfg, key = policy.megatron_cfg, policy.key("megatron_cfg")
    if device_type == "cpu" and cfg.transformer_impl == "transformer_engine":
        yield f"{key}.transformer_impl=transformer_engine needs CUDA, and the workers are on a CPU; use `auto`"
    if device_type == "cpu" and cfg.fp8_cfg.enabled:
        yield f"{key}.fp8_cfg.enabled=true needs CUDA, and the workers are on a CPU; set it to false"
    elif cfg.fp8_cfg.enabled and (cfg.transformer_impl == "local" or policy.precision == "float32"):
        yield f"{key}.fp8_cfg.enabled=true needs {key}.transformer_impl=auto and precision=bfloat16"


def _model(cfg: MegatronConfig, key: str, config: PreTrainedConfig) -> Iterator[str]:
    if has_own_code(config):
        yield f"{key}.enabled=true builds Megatron's layers, and not the model's own code; {_AUTOMODEL}"
        return
    if config.model_type not in FAMILIES:
        yield f"{key}.enabled=true takes {', '.join(FAMILIES)}, and the model is a `{config.model_type}`; {_AUTOMODEL}"
        return
    unmapped = [name for name in _UNMAPPED if quirks.setting(config, name) and (config.model_type, name) not in _MAPPED]
    unmapped += ["n_shared_experts"] * (config.model_type in mtp.DEEPSEEK and not config.n_shared_experts)
    unmapped += [name for name, own in _AS_PUBLISHED.get(config.model_type, {}).items() if getattr(config, name) != own]
    for name in unmapped + ["decoder_sparse_step"] * ((quirks.setting(config, "decoder_sparse_step") or 1) > 1):
        yield f"{key}.enabled=true cannot convert a model with {name}={getattr(config, name)}; {_AUTOMODEL}"
    tp, (heads, kv_heads) = cfg.tensor_model_parallel_size, quirks.heads(config)
    widths = {"query, key and value rows": (heads + 2 * kv_heads) * quirks.head_size(config)}
    if not quirks.experts(config) or config.model_type in mtp.DEEPSEEK:
        widths["MLP columns"] = config.intermediate_size
    if config.model_type in mtp.DEEPSEEK:
        widths["columns of shared experts"] = config.moe_intermediate_size * config.n_shared_experts
    if config.model_type == "nemotron_h":
        of_kind = {
            "linear_attention": {"Mamba groups": config.n_groups},
            "mlp": {"MLP columns": config.intermediate_size},
            "moe": {"columns of shared experts": config.moe_shared_expert_intermediate_size},
        }
        widths.pop("MLP columns", None)
        widths |= {name: width for kind in config.layer_types for name, width in of_kind.get(kind, {}).items()}
        yield from _mamba(cfg, key, config)
    for name, width in widths.items():
        if width % tp and not heads % tp:
            yield f"{key}.tensor_model_parallel_size={tp} does not divide the model's {width} {name}; lower it"
    if quirks.experts(config) and tp > 1 and not cfg.sequence_parallel:
        yield f"{key}.tensor_model_parallel_size={tp} on a mixture of experts needs {key}.sequence_parallel=true"


def _mamba(cfg: MegatronConfig, key: str, config: PreTrainedConfig) -> Iterator[str]:
    """CP divides a TP rank's Mamba heads again, and gives a rank either whole groups or a part of one."""
    tp, cp = cfg.tensor_model_parallel_size, cfg.context_parallel_size
    if "linear_attention" not in config.layer_types or config.n_groups % tp:
        return
    heads, groups = config.mamba_num_heads // tp, config.n_groups // tp
    sizes = [size for size in range(1, heads + 1) if not heads % size and not (groups % size and size % groups)]
    if cp not in sizes:
        yield (
            f"{key}.context_parallel_size={cp} cannot divide the {heads} Mamba heads, in {groups} group(s), that a "
            f"tensor-parallel rank has; use one of {sizes}"
        )


def _router_bias(cfg: MegatronConfig, key: str, config: PreTrainedConfig) -> Iterator[str]:
    if not has_router_bias(config):
        return
    if cfg.moe_router_enable_expert_bias is False:
        yield f"{key}.moe_router_enable_expert_bias=false would drop the bias of the model's routers; remove it"
    if cfg.moe_router_bias_update_rate and cfg.peft.enabled:
        yield (
            f"{key}.moe_router_bias_update_rate={cfg.moe_router_bias_update_rate} would change the base under "
            f"{key}.peft, which an adapter cannot hold; set it to 0"
        )


def _mtp(cfg: MegatronConfig, key: str, config: PreTrainedConfig) -> Iterator[str]:
    if not cfg.mtp_layers:
        return
    given = f"{key}.mtp_num_layers={cfg.mtp_num_layers}"
    stored = quirks.setting(config, "num_mtp_layers", "num_nextn_predict_layers") or 0
    if config.model_type not in mtp.FAMILIES:
        yield f"{given} is built for {', '.join(mtp.FAMILIES)}, and the model is a `{config.model_type}`; set it to 0"
    elif cfg.mtp_layers > stored:
        repeat = f", or set {key}.mtp_use_repeated_layer=true" if stored else ""
        yield f"{given}, but the model's config has num_nextn_predict_layers={stored}; set it to {stored}{repeat}"
    elif config.model_type == "nemotron_h" and not (
        config.mtp_layers_block_type == mtp.NEMOTRON_LAYERS and has_router_bias(config)
    ):
        yield f"{given} needs a decoder with experts, and mtp_layers_block_type={mtp.NEMOTRON_LAYERS}; set it to 0"
    if cfg.peft.enabled:
        yield f"{given} cannot go with {key}.peft, since an adapter cannot hold MTP layers; set it to 0"


def _stages(cfg: MegatronConfig, key: str, layers: int) -> Iterator[str]:
    stages = cfg.pipeline_model_parallel_size
    ends = [size for size in (cfg.num_layers_in_first_pipeline_stage, cfg.num_layers_in_last_pipeline_stage) if size]
    left, others = layers - sum(ends), stages - len(ends)
    if 1 < stages <= layers and (left < others or left % others if others else left):
        yield (
            f"{key}.pipeline_model_parallel_size={stages} leaves {left} of the model's {layers} layers for {others} "
            "equal stages; change it, or num_layers_in_first_pipeline_stage and num_layers_in_last_pipeline_stage"
        )
