"""`policy`: the model, its optimizer and its layout."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.config.schema.megatron import MegatronConfig, PeftConfig

# Each of Megatron's linear layers stands for these of Hugging Face's.
_FUSED_LAYERS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
# For a key of `dtensor_cfg`, the one of `megatron_cfg` that means the same.
MEGATRON_NAMES = {
    "activation_checkpointing": "activation_checkpointing",
    "tensor_parallel_size": "tensor_model_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "context_parallel_size": "context_parallel_size",
    "pipeline_parallel_size": "pipeline_model_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
    "lora_cfg": "peft",
}


class TokenizerConfig(Section):
    name: str | None = None
    """A Hub name or a folder. By default, the model's."""
    chat_template: str | None = "default"
    """`default` is the tokenizer's own, and null joins the contents as they are; else Jinja text or a `.jinja` path."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Passed to the template, such as `enable_thinking`."""
    response_template: (
        Literal["hermes", "qwen3_coder", "llama3", "gemma4", "gpt_oss", "glm", "mistral", "mistral_json"]
        | dict[str, Any]
        | None
    ) = None
    """The form of a reply's tool calls: a name, or a response template of transformers. By default, the model's."""
    think_tags: bool = False
    """Read `<think>…</think>` in a reply as its reasoning, even if the chat template does not know those tags."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """With `is_vlm`, settings that replace the processor's own, such as `max_pixels` or `do_image_splitting`."""


class OptimizerConfig(Section):
    name: str = "torch.optim.AdamW"
    """An optimizer class, by dotted path or `file.py:name`. `bitsandbytes.optim.AdamW8bit` has 8-bit state."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments. `lr` is 5e-6 unless given."""
    cpu_offload: bool = False
    """Keep the optimizer's state in host memory, and take its steps there. The weights stay on the device."""


class SchedulerConfig(Section):
    name: str
    """A scheduler class, by dotted path or `file.py:name`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""


class Milestones(Section):
    milestones: list[NonNegativeInt]
    """The steps at which each scheduler of a list hands over to the next."""


class TokenBudgetConfig(Section):
    enabled: bool = False
    """Fill micro-batches up to a number of tokens rather than a number of samples."""
    train_mb_tokens: PositiveInt | None = None
    """Tokens in a training micro-batch. By default, `train_micro_batch_size` × `max_total_sequence_length`; on a GPU,
    if the recipe does not set that size either, as many as fit in free memory."""
    logprob_mb_tokens: PositiveInt | None = None
    """Tokens in a micro-batch with no gradient. By default, `logprob_batch_size` × `max_total_sequence_length`; on a
    GPU, if the recipe sets no size of any micro-batch, as many as fit in free memory."""


class PackingConfig(TokenBudgetConfig):
    enabled: bool = True
    """Fill micro-batches up to a number of tokens rather than a number of samples."""


class LoRAConfig(Section):
    ARITHMETIC: ClassVar[tuple[str, ...]] = ("dim", "alpha", "use_rslora", "rank_pattern", "alpha_pattern")

    enabled: bool = False
    """Train low-rank adapters, and freeze the rest. The reference policy then needs no second model."""
    dim: PositiveInt = 8
    """The adapters' rank."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / dim`."""
    use_rslora: bool = False
    """Scale it by `alpha / sqrt(dim)` instead, as rank-stabilised LoRA does."""
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    """Another `dim` for some layers, by a regular expression for the end of their names, as in PEFT."""
    alpha_pattern: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Another `alpha` for some layers, in the same way."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """The adapters' dropout rate, in the training pass alone."""
    dropout_position: Literal["pre", "post"] = "post"
    """`pre` drops an adapter's inputs, as PEFT does, and `post` its outputs."""
    target_modules: list[str] = Field(default_factory=list)
    """Linear layers to adapt, by name or pattern, such as `q_proj` or `*mlp*`."""
    exclude_modules: list[str] = Field(default_factory=list)
    """Linear layers to leave alone."""
    match_all_linear: bool = True
    """With no `target_modules`, adapt every linear layer but the head."""
    target_parameters: list[str] = Field(default_factory=list)
    """Weights outside linear layers to adapt, such as `experts.gate_up_proj`. Each expert gets its own adapter."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train in full, such as `embed_tokens` and `lm_head`. Tied weights stay tied."""
    lora_A_init: Literal["xavier", "uniform"] = "xavier"
    """How A starts. B starts at zero."""
    base_precision: Literal["float32", "bfloat16", "nf4"] | None = None
    """How the frozen weights are stored. `nf4` is QLoRA's 4-bit format. By default, as the model computes."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.dropout and self.target_parameters:
            raise ValueError("an adapter in target_parameters is added to its weight, and so has no dropout; use 0")
        for pattern in [*self.rank_pattern, *self.alpha_pattern]:
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ValueError(f"`{pattern}` is not a regular expression ({error}); write `.*` for any") from None
        return self

    def arithmetic(self) -> dict[str, Any]:
        """Return the settings that decide what an adapter's matrices add to its base."""
        return self.model_validate(self.model_dump()).model_dump(include=set(self.ARITHMETIC))

    def rank(self, target: str) -> int:
        """Return the rank of the adapter on the layer or parameter of this name."""
        return _by_pattern(self.rank_pattern, target, self.dim)

    def scale(self, target: str) -> float:
        """Return the factor of that adapter's output."""
        return _by_pattern(self.alpha_pattern, target, self.alpha) / self.rank(target) ** (
            0.5 if self.use_rslora else 1
        )

    @classmethod
    def of_peft(cls, peft: PeftConfig) -> Self:
        """The same adapters, by Hugging Face's names."""

        def translated(patterns: list[str]) -> list[str]:
            patterns = [p.replace("self_attention", "self_attn").replace("decoder.", "") for p in patterns]
            for fused, parts in _FUSED_LAYERS.items():
                patterns = [pattern.replace(fused, part) for pattern in patterns for part in parts]
            return list(dict.fromkeys(patterns))

        return cls(
            enabled=peft.enabled,
            dim=peft.dim,
            alpha=peft.alpha,
            use_rslora=peft.use_rslora,
            target_modules=translated(peft.target_modules),
            exclude_modules=translated(peft.exclude_modules),
            lora_A_init="xavier" if peft.lora_A_init_method == "xavier" else "uniform",
        )


def _by_pattern[T](values: dict[str, T], name: str, default: T) -> T:
    return next((value for pattern, value in values.items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), default)


class RouterReplayConfig(Section):
    enabled: bool = False
    """In a mixture of experts, train with the experts that were chosen when the log-probs were first computed."""


class RewardModelConfig(Section):
    enabled: bool | None = None
    """Whether the model has a scalar head. The command decides that, so the key may only agree with it."""
    reward_model_type: Literal["bradley_terry"] = "bradley_terry"
    """The reward model's loss."""


class FreezeConfig(Section):
    freeze_vision_tower: bool = False
    """With `is_vlm`, leave the vision tower as it is. Otherwise no image reaches it, and it is never trained."""
    freeze_language_model: bool = False
    """With `is_vlm`, train only what turns images into embeddings."""


class AutomodelKwargs(Section):
    attn_implementation: Literal["eager", "sdpa", "flash_attention_2", "flex_attention"] | None = None
    """The trainer's attention kernel. By default, the fastest. Any but `flex_attention` turns `use_flex_attention`
    off."""
    use_sdpa_patching: bool = True
    """Allow all of SDPA's kernels in the trainer's passes. If false, torch's own settings in the process decide."""
    freeze_config: FreezeConfig = FreezeConfig()


class DTensorConfig(Section):
    enabled: bool = True
    """Train on Automodel, unless `megatron_cfg.enabled` or `trainer` names another back end."""
    activation_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass instead of keeping them."""
    enable_compile: bool = True
    """On CUDA, run each decoder layer under `torch.compile`. It needs `use_flex_attention`."""
    use_flex_attention: bool = True
    """On CUDA, attend over a whole micro-batch, with its shared prefixes, in one call of flex attention."""
    tensor_parallel_size: PositiveInt = 1
    """Workers that divide each layer's heads and columns, and the vocabulary."""
    sequence_parallel: bool = False
    """Under tensor parallelism, shard the activations between blocks by token."""
    context_parallel_size: PositiveInt = 1
    """Workers that divide each micro-batch's tokens."""
    context_parallel_attention: Literal["auto", "ring", "ulysses"] = "auto"
    """`auto` is Ulysses where the heads divide evenly, else the ring."""
    pipeline_parallel_size: PositiveInt = 1
    """Workers that divide the layers."""
    expert_parallel_size: PositiveInt = 1
    """Workers that divide each layer's experts. They are the same workers that divide the data."""
    dp_replicate_size: PositiveInt = 1
    """HSDP: the number of copies of the sharded weights among the data-parallel workers."""
    cpu_offload: bool = False
    """Keep master weights, gradients and optimizer state in host memory."""
    custom_parallel_plan: str | None = None
    """A dict from module patterns to torch `ParallelStyle`s, or a function giving one, to replace the built-in plan."""
    lora_cfg: LoRAConfig = LoRAConfig()
    automodel_kwargs: AutomodelKwargs = AutomodelKwargs()

    def model_post_init(self, _: object) -> None:
        if (attention := self.automodel_kwargs.attn_implementation) not in (None, "flex_attention"):
            self.use_flex_attention = False
        elif attention and not self.use_flex_attention:
            raise ValueError("attn_implementation=flex_attention needs use_flex_attention=true; set that, or use null")


class PolicyConfig(Section):
    model_name: str
    """A Hub name or a folder. The one key that has no default."""
    hf_config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those of the model's `config.json`."""
    trust_remote_code: bool = False
    """Run the Python files of the model's own repository, for its config, its model class and its tokenizer."""
    is_vlm: bool = False
    """Show the model the rows' images. The commands `vlm_sft` and `vlm_grpo` set it."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in; master weights are always fp32. `auto` is bfloat16 on a GPU that has it."""
    dequantize_base_checkpoint: bool = False
    """Run a quantised checkpoint as a plain model. Otherwise, under LoRA, one in NF4 stays so; any other is still
    dequantised, but with a warning."""
    max_total_sequence_length: int = Field(2048, ge=2)
    """The most tokens in a sample, prompt included."""
    train_global_batch_size: PositiveInt | None = None
    """Samples, or pairs, in one optimizer step. By default the whole rollout in GRPO, and 32 otherwise."""
    train_micro_batch_size: PositiveInt = 1
    """Samples in a worker's training micro-batch, or with a token budget, the number of longest samples that fit."""
    logprob_batch_size: PositiveInt | None = None
    """The same for passes with no gradient. By default, they are cut like training passes."""
    logprob_chunk_size: PositiveInt | None = None
    """Tokens whose logits exist at one time. By default, as many as make 128 MiB, or on a GPU up to 1 GiB."""
    use_fused_linear_logprobs: bool = True
    """On CUDA, compute log-probs and their gradient from the head's logits in fused kernels."""
    sequence_packing: PackingConfig = PackingConfig()
    dynamic_batching: TokenBudgetConfig = TokenBudgetConfig()
    share_prefixes: bool = True
    """Compute a group's prompt once in each micro-batch."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the gradient to this norm; null does not clip."""
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig | list[SchedulerConfig | Milestones] | None = None
    """Stepped once for each rollout. A list runs in sequence, with `milestones` as its last item."""
    refit_buffer_size_gb: PositiveFloat = 0.25
    """The size, in GiB, of the buckets in which weights travel to the engine and to disk."""
    reward_model_cfg: RewardModelConfig = RewardModelConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    trainer: str | None = None
    """A training back end of your own, by dotted path or `file.py:name`. It takes its layout from `dtensor_cfg`."""
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()
    generation: GenerationConfig = GenerationConfig()

    _section: str = "policy"
    _keys: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_back_end(self) -> Self:
        if self.megatron_cfg.enabled and self.trainer:
            raise ValueError(
                f"policy.trainer={self.trainer} and Megatron are both chosen; "
                "override with policy.megatron_cfg.enabled=false"
            )
        if not (self.dtensor_cfg.enabled or self.megatron_cfg.enabled):
            raise ValueError(
                "policy.dtensor_cfg.enabled=false leaves no back end unless policy.megatron_cfg.enabled is true; "
                "override with policy.dtensor_cfg.enabled=true"
            )
        return self

    @property
    def parallelism(self) -> DTensorConfig:
        """The layout and the adapters, in one vocabulary whichever section sets them."""
        if not (cfg := self.megatron_cfg).enabled:
            return self.dtensor_cfg
        values = {name: getattr(cfg, theirs) for name, theirs in MEGATRON_NAMES.items()}
        return DTensorConfig.model_validate(values | {"lora_cfg": LoRAConfig.of_peft(cfg.peft)})

    @property
    def on_automodel(self) -> bool:
        """Whether the default back end trains this model."""
        return not (self.trainer or self.megatron_cfg.enabled)

    @property
    def offloaded_fraction(self) -> float:
        """The share of the optimizer's state that stays in host memory."""
        own = self.megatron_cfg.optimizer if self.megatron_cfg.enabled else None
        if own and own.optimizer_cpu_offload:
            return own.optimizer_offload_fraction or 1.0
        return float(self.optimizer.cpu_offload)

    @property
    def dropout(self) -> float:
        """The rate of LoRA's dropout, which is the only one that is ever on."""
        adapters = self.parallelism.lora_cfg
        return adapters.dropout if adapters.enabled else 0.0

    @property
    def token_budget(self) -> TokenBudgetConfig | None:
        """The section that limits a micro-batch's tokens. With none, its samples are limited."""
        return next((cfg for cfg in (self.dynamic_batching, self.sequence_packing) if cfg.enabled), None)

    def under(self, section: str, **keys: str) -> Self:
        """Record that the recipe sets this model in `section`, except for the fields in `keys`, and return it."""
        self._section, self._keys = section, keys
        return self

    def key(self, name: str) -> str:
        """Return the recipe's key for one of these fields, or for one of `parallelism`, for use in a message."""
        if name in DTensorConfig.model_fields:
            on_megatron = self.megatron_cfg.enabled and name in MEGATRON_NAMES
            name = f"megatron_cfg.{MEGATRON_NAMES[name]}" if on_megatron else f"dtensor_cfg.{name}"
        return self._keys.get(name, f"{self._section}.{name}")
