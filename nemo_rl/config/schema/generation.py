"""The `policy.generation` section: the engine, the sampling parameters and the placement of generation."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.endpoint import EndpointConfig
from nemo_rl.config.schema.engines import BuiltinConfig, SglangConfig, TrtllmConfig, VllmConfig

ENGINES = ("auto", "builtin", "vllm", "sglang", "trtllm")


class ResourcesConfig(Section):
    gpus_per_node: PositiveInt | None = None
    """Generation workers on each of their nodes, when not colocated."""
    num_nodes: PositiveInt | None = None
    """Nodes set aside for generation, when not colocated."""


class ColocatedConfig(Section):
    enabled: bool = True
    """Generate on the training workers. If false, `resources` are taken out of `cluster` for generation."""
    resources: ResourcesConfig = ResourcesConfig()


class EngineConfig(Section):
    """The generation keys that training and evaluation share."""

    backend: str = "auto"
    """`builtin`, `vllm`, `sglang`, `trtllm`, or a back end of your own by dotted path or `file.py:name`. `auto` is
    the built-in engine on a CPU without FP8, and on one GPU if the recipe sets no key of vLLM's; otherwise vLLM."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion. It is also cut where the sample reaches `max_total_sequence_length`."""
    top_k: PositiveInt | None = None
    """Sample from the k likeliest tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens whose probability reaches this."""
    stop_token_ids: list[NonNegativeInt] | None = None
    """Ids that end a sample, besides the end tokens of the tokenizer, the chat template and the model's configs."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    """Texts that end a sample. The token that completes one is kept."""
    bad_words: list[Annotated[str, Field(min_length=1)]] | None = Field(default=None, max_length=64)
    """Up to 64 texts whose tokens are never sampled in a row. On vLLM and the built-in engine."""
    ignore_eos: bool = False
    """Go on past the model's own end tokens, as benchmarks do. `stop_token_ids` and `stop_strings` still apply."""
    endpoint: EndpointConfig = EndpointConfig()
    builtin_cfg: BuiltinConfig = BuiltinConfig()
    vllm_cfg: VllmConfig = VllmConfig()
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More of vLLM's engine arguments."""
    sglang_cfg: SglangConfig = SglangConfig()
    sglang_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More of SGLang's server arguments."""
    trtllm_cfg: TrtllmConfig = TrtllmConfig()
    trtllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments of TensorRT-LLM's `LLM`."""

    @field_validator("backend")
    @classmethod
    def _is_an_engine(cls, name: str) -> str:
        if name not in ENGINES and "." not in name:
            raise ValueError(f"that engine is not built; use {', '.join(ENGINES)} or `file.py:name`")
        return name


class GenerationConfig(EngineConfig):
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and the trainer alike."""
    val_temperature: NonNegativeFloat | None = None
    """The temperature in validation, where 0 is greedy. By default, `temperature`."""
    val_top_k: PositiveInt | None = None
    """Top-k in validation. If the key is absent, `top_k`."""
    val_top_p: float | None = Field(default=None, gt=0, le=1)
    """Top-p in validation. By default, `top_p`."""
    max_logprob_drift: PositiveFloat | None = 0.25
    """End the run if the sampler's and the trainer's log-probs differ by more than this, in nats, on average over a
    step's tokens. Samples that are n steps old may differ n + 1 times as much. Null sets no limit."""
    colocated: ColocatedConfig = ColocatedConfig()
