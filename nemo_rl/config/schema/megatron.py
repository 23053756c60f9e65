"""The `policy.megatron_cfg` section, which configures training on Megatron."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section


class MegatronOptimizerConfig(Section):
    optimizer: Literal["adam", "sgd"] = "adam"
    """`adam` has decoupled weight decay. `sgd` needs `use_distributed_optimizer=false`."""
    lr: NonNegativeFloat = 5e-6
    """The peak learning rate."""
    min_lr: NonNegativeFloat = 0
    """Where `megatron_cfg.scheduler`'s decay ends."""
    weight_decay: NonNegativeFloat = 0.01
    """As is Megatron's custom, norms and biases get none."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    sgd_momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum."""
    clip_grad: NonNegativeFloat | None = None
    """Replaces `policy.max_grad_norm`; 0 does not clip."""
    use_distributed_optimizer: bool = True
    """Shard master weights and optimizer state over the DP × CP workers."""
    optimizer_cpu_offload: bool | None = False
    """Keep master weights and optimizer state in host memory, and update them there."""
    optimizer_offload_fraction: float | None = None
    """The share of them that `optimizer_cpu_offload` moves. With null or 0, it moves all."""


class DistributedDataParallelConfig(Section):
    overlap_grad_reduce: bool | None = False
    """Sum each bucket of gradients over the DP × CP workers as soon as the step's last backward pass has filled it."""
    overlap_param_gather: bool | None = False
    """Gather the updated weights in the background. Each layer of the next pass waits only for its own."""


class MegatronSchedulerConfig(Section):
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "constant"
    """How the rate falls to `min_lr` after the warm-up."""
    lr_decay_iters: PositiveInt | None = None
    """The step at which it gets there. Any style but `constant` needs it."""
    lr_warmup_iters: NonNegativeInt = 0
    """Steps over which the rate rises in a line from `lr_warmup_init`."""
    lr_warmup_init: NonNegativeFloat = 0
    """The rate at the first step of a warm-up."""
    end_weight_decay: NonNegativeFloat | None = None
    """Replaces the optimizer's weight decay, for the whole run."""


class PeftConfig(Section):
    enabled: bool = False
    """Train low-rank adapters, and freeze the rest. The reference policy then needs no second model."""
    dim: PositiveInt = 8
    """The adapters' rank."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / dim`."""
    use_rslora: bool = False
    """Scale it by `alpha / sqrt(dim)` instead, as rank-stabilised LoRA does."""
    target_modules: list[str] = Field(default_factory=list)
    """Layers to adapt, by Megatron's names (`linear_qkv`) or Hugging Face's (`q_proj`). By default, all."""
    exclude_modules: list[str] = Field(default_factory=list)
    """Layers to leave alone."""
    lora_A_init_method: Literal["xavier", "kaiming"] = "xavier"
    """How A starts. B starts at zero."""


class FP8Config(Section):
    enabled: bool = False
    """Multiply in FP8, through Transformer Engine. Results then depend a little on packing and layout."""
    fp8: Literal["e4m3", "hybrid"] = "e4m3"
    """`hybrid` has gradients in E5M2."""
    fp8_recipe: Literal["blockwise", "tensorwise", "mxfp8"] = "blockwise"
    """What shares a scale."""


class MegatronConfig(Section):
    enabled: bool = False
    """Train on Megatron instead of Automodel."""
    tensor_model_parallel_size: PositiveInt = 1
    """Workers that divide each layer's heads and columns, and the vocabulary."""
    sequence_parallel: bool = False
    """Under tensor parallelism, shard the activations between blocks by token."""
    context_parallel_size: PositiveInt = 1
    """Workers that divide each micro-batch's tokens."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Workers that divide the layers."""
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    """By default, as many as in the others."""
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    """By default, as many as in the others."""
    expert_model_parallel_size: PositiveInt = 1
    """Workers that divide each layer's experts. They are the same workers that divide the rest of a stage."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass instead of keeping them."""
    recompute_granularity: Literal["full", "selective"] = "full"
    """With `activation_checkpointing`: whole layers, or `recompute_modules`."""
    recompute_modules: list[Literal["core_attn", "mlp", "moe"]] | None = None
    """What `selective` computes again. By default, `core_attn`."""
    transformer_impl: Literal["auto", "transformer_engine", "local"] = "auto"
    """Whose linear layers and norms. `auto` is Transformer Engine's in bfloat16, on a GPU with flash attention."""
    attention_backend: str | None = None
    """On CUDA, `unfused` and `local` take the plain attention, and any other value takes flex attention."""
    apply_rope_fusion: bool | None = None
    """Rotate queries and keys in compiled code. By default, on CUDA."""
    bias_activation_fusion: bool | None = None
    """Compute an MLP's SwiGLU or GeGLU in one kernel. By default, on CUDA."""
    gradient_accumulation_fusion: bool | None = False
    """Have Transformer Engine's products add the weights' gradients straight to their fp32 sums."""
    moe_grouped_gemm: bool | None = None
    """Multiply by all of a worker's experts in one call. By default, with Transformer Engine."""
    moe_permute_fusion: bool | None = None
    """Sort tokens by expert, and back, in fused kernels. By default, with Transformer Engine."""
    use_fused_weighted_squared_relu: bool | None = None
    """Compute the experts' squared ReLU and its routing weight in one kernel. By default, with `moe_grouped_gemm`."""
    moe_shared_expert_overlap: bool | None = False
    """On CUDA, run the shared experts while tokens travel to and from the routed ones."""
    freeze_moe_router: bool = False
    """Leave the routers' weights as they are."""
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    """What routers compute in. By default, `policy.precision`, or fp32 for a router with a bias."""
    moe_router_enable_expert_bias: bool | None = None
    """A router has a bias if the model has one, and `false` is then refused."""
    moe_router_bias_update_rate: NonNegativeFloat | None = 0
    """How far each optimizer step moves that bias, down for an expert with more than the mean load and else up."""
    moe_router_load_balancing_type: Literal["none", "aux_loss"] = "none"
    """`aux_loss` adds each router's balancing loss, taken for each sample. A dense model has none."""
    moe_aux_loss_coeff: NonNegativeFloat | None = None
    """That loss's weight. By default, the model's `router_aux_loss_coef` or `aux_loss_alpha`, or else 0.0001."""
    mtp_num_layers: NonNegativeInt | None = 0
    """How many further tokens the model's multi-token prediction (MTP) layers learn to predict. 0 builds none."""
    mtp_loss_scaling_factor: NonNegativeFloat = 0.1
    """The weight of their mean cross-entropy in the loss."""
    mtp_use_repeated_layer: bool = False
    """Use the first MTP layer at every depth."""
    mtp_detach_heads: bool = False
    """Train only the MTP layers with that loss, and clip their gradient on its own."""
    optimizer: MegatronOptimizerConfig | None = None
    """Replaces `policy.optimizer`."""
    scheduler: MegatronSchedulerConfig | None = None
    """Replaces `policy.scheduler`, and like it steps once for each rollout."""
    distributed_data_parallel_config: DistributedDataParallelConfig = DistributedDataParallelConfig()
    peft: PeftConfig = PeftConfig()
    fp8_cfg: FP8Config = FP8Config()

    @property
    def mtp_layers(self) -> int:
        """The number of MTP layers with weights of their own."""
        depths = (self.mtp_num_layers or 0) if self.enabled else 0
        return min(depths, 1) if self.mtp_use_repeated_layer else depths

    def trains_on_every_sample(self, model_config: object) -> bool:
        """Whether a sample changes the model even if the algorithm's loss gives it no gradient."""
        moves_bias = self.enabled and self.moe_router_bias_update_rate and has_router_bias(model_config)
        return bool(self.balancing_weight(model_config) or moves_bias or self.mtp_layers * self.mtp_loss_scaling_factor)

    def balancing_weight(self, model_config: object) -> float:
        """Return the weight of the MoE load-balancing loss, or 0 if there is no such loss."""
        own = getattr(model_config, "router_aux_loss_coef", None)
        if own is None and has_router_bias(model_config):
            own = getattr(model_config, "aux_loss_alpha", 1e-4)  # DeepSeek-V3's
        if own is None or not self.enabled or self.moe_router_load_balancing_type == "none":
            return 0.0
        return own if self.moe_aux_loss_coeff is None else self.moe_aux_loss_coeff


def has_router_bias(model_config: object) -> bool:
    """Whether a model that Megatron takes has DeepSeek-V3's router, which adds a bias to the scores when it chooses."""
    kinds = getattr(model_config, "layers_block_type", ["moe"])  # Nemotron-H counts experts even if no layer has any
    return "moe" in kinds and bool(getattr(model_config, "n_routed_experts", None))
