"""The sections of `policy.generation` that configure one generation engine each."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section

type Precision = Literal["auto", "float32", "bfloat16"]


class BuiltinConfig(Section):
    kv_cache_gb: PositiveFloat = 2.0
    """The most memory that a worker's KV cache takes, in GiB. Samples that do not fit wait for others to finish. On a
    GPU, it comes from free memory unless the recipe sets it."""
    max_batch_size: PositiveInt = 256
    """The most samples that a worker decodes at once. On a GPU, it comes from free memory unless the recipe sets it."""
    enable_prefix_caching: bool = True
    """Reuse the keys and values of tokens that the same weights have read, such as an episode's earlier turns."""
    use_kernels: bool = True
    """Attend and sample with our own kernels, not with plain torch. Fused layers and CUDA graphs need them."""
    fuse_layers: bool = True
    """On a GPU, run the layers of Llama, Mistral, Qwen2 and Qwen3 on fused kernels, not on transformers' modules."""
    enforce_eager: bool = False
    """Use no CUDA graphs."""


class VllmConfig(Section):
    tensor_parallel_size: PositiveInt = 1
    """Workers that divide each layer of one engine."""
    pipeline_parallel_size: PositiveInt = 1
    """Workers that divide one engine's layers."""
    expert_parallel_size: PositiveInt = 1
    """Above 1, each of the `tensor_parallel_size` workers has whole experts. Any size but that one gets a warning."""
    distributed_executor_backend: Literal["mp", "external_launcher"] | None = None
    """`external_launcher` (SPMD) runs one vLLM process for each worker. It is the default if an engine spans nodes."""
    gpu_memory_utilization: float = Field(default=0.6, gt=0, le=1)
    """The share of a GPU's memory that the engine takes while it is awake."""
    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a sample, if fewer than `max_total_sequence_length`."""
    precision: Precision | Literal["fp8"] | None = None
    """What the engine computes in. By default, the trainer's precision. With `fp8`, each refit quantises the matrices
    of attention, MLPs and experts, and the rest is in bf16."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """`fp8` and `fp8_e4m3` both store keys and values in E4M3, with scales of 1."""
    quantization_ignored_layer_kws: list[Annotated[str, Field(min_length=1)]] | None = None
    """Under `fp8`, a matrix stays in bf16 if its name has one of these texts, and so do those fused with it."""
    num_first_layers_in_bf16: NonNegativeInt = 0
    """Under `fp8`, so many of the first layers stay in bf16."""
    num_last_layers_in_bf16: NonNegativeInt = 0
    """Under `fp8`, so many of the last layers stay in bf16."""
    use_deep_gemm: bool = False
    """Under `fp8`, let vLLM multiply with DeepGEMM, which needs a Hopper or Blackwell GPU and nvcc."""
    pow2_weight_scaling_factors: bool = False
    """Under `fp8`, round the weights' scales up to powers of two."""
    pow2_activation_scaling_factors: bool = False
    """The same for the activations' scales. It needs the two keys above."""
    enforce_eager: bool = False
    """Use no CUDA graphs and no compilation, for a quicker start."""
    enable_prefix_caching: bool | None = None
    """Compute a group's prompt once. By default, wherever vLLM can for the model."""
    load_format: Literal["auto", "dummy"] | None = None
    """`auto` reads the model's files at start-up. By default `dummy`, unless the model's quirks say otherwise."""
    env_vars: dict[str, str | int] | None = None
    """Environment variables for the engine's processes."""

    @property
    def fp8_setting(self) -> str | None:
        """The first key that asks for FP8, as `key=value`, if any does."""
        if self.precision == "fp8":
            return "precision=fp8"
        return None if self.kv_cache_dtype == "auto" else f"kv_cache_dtype={self.kv_cache_dtype}"


class SglangConfig(Section):
    tp_size: PositiveInt = 1
    """Workers that divide each layer of one engine."""
    pp_size: PositiveInt = 1
    """Workers that divide one engine's layers."""
    ep_size: PositiveInt = 1
    """How many of the `tp_size` workers divide the experts."""
    mem_fraction_static: float = Field(default=0.6, gt=0, le=1)
    """The share of a GPU's memory that weights and KV cache take while the engine is awake."""
    context_length: int | None = Field(default=None, ge=2)
    """The most tokens in a sample, if fewer than `max_total_sequence_length`."""
    dtype: Precision | None = None
    """What the engine computes in. By default, the trainer's precision."""
    max_running_requests: PositiveInt | None = None
    """The most samples that an engine decodes at once."""
    disable_cuda_graph: bool = False
    """Use no CUDA graphs, for a quicker start."""
    load_format: Literal["auto", "dummy"] | None = None
    """`auto` reads the model's files at start-up. By default `dummy`, unless the model's quirks say otherwise."""


class TrtllmConfig(Section):
    tensor_parallel_size: PositiveInt = 1
    """Workers, all on one node, that divide each layer of one engine."""
    moe_expert_parallel_size: PositiveInt | None = None
    """How many of them divide the experts."""
    moe_tensor_parallel_size: PositiveInt | None = None
    """How many of them divide each expert."""
    gpu_memory_utilization: float = Field(default=0.6, gt=0, le=1)
    """The share of a GPU's free memory that the KV cache takes."""
    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a sample, if fewer than `max_total_sequence_length`."""
    precision: Precision | None = None
    """What the engine computes in. By default, the trainer's precision."""
    max_batch_size: PositiveInt = 256
    """The most samples that an engine decodes at once."""
    max_num_tokens: PositiveInt = 8192
    """The most tokens in one of the engine's forward passes."""
