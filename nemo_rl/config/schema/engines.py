"""The sections of `policy.generation` that configure one generation engine each."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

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
    precision: Precision | None = None
    """What the engine computes in. By default, the trainer's precision."""
    enforce_eager: bool = False
    """Use no CUDA graphs and no compilation, for a quicker start."""
    enable_prefix_caching: bool | None = None
    """Compute a group's prompt once. By default, wherever vLLM can for the model."""
    load_format: Literal["auto", "dummy"] | None = None
    """`auto` reads the model's files at start-up. By default `dummy`, unless the model's quirks say otherwise."""
    env_vars: dict[str, str | int] | None = None
    """Environment variables for the engine's processes."""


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
