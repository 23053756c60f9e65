"""`policy.generation`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section


class ResourcesConfig(Section):
    gpus_per_node: PositiveInt | None = None
    """Generation workers on each of their nodes, when not colocated."""
    num_nodes: PositiveInt | None = None
    """Nodes set aside for generation, when not colocated."""


class ColocatedConfig(Section):
    enabled: bool = True
    """Generate on the training workers. If false, `resources` are taken out of `cluster` for generation."""
    resources: ResourcesConfig = ResourcesConfig()


class BuiltinConfig(Section):
    kv_cache_gb: PositiveFloat = 2.0
    """The most memory that a worker's KV cache takes, in GiB. Samples that do not fit wait for others to finish."""
    max_batch_size: PositiveInt = 256
    """The most samples that a worker decodes at once."""


class EngineConfig(Section):
    """The keys that training and evaluation share."""

    backend: Literal["auto", "builtin"] = "auto"
    """The engine. `auto` is the built-in one."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion. It is also cut where the sample reaches `max_total_sequence_length`."""
    top_k: PositiveInt | None = None
    """Sample from the k likeliest tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens whose probability reaches this."""
    stop_token_ids: list[NonNegativeInt] | None = None
    """Ids that end a sample, besides the tokenizer's end token and all those of the model's configs."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    """Texts that end a sample. The token that completes one is kept."""
    ignore_eos: bool = False
    """Go on past the model's own end tokens, as benchmarks do. `stop_token_ids` and `stop_strings` still apply."""
    builtin_cfg: BuiltinConfig = BuiltinConfig()


class GenerationConfig(EngineConfig):
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and the trainer alike."""
    val_temperature: NonNegativeFloat | None = None
    """The temperature in validation, where 0 is greedy. By default, `temperature`."""
    val_top_k: PositiveInt | None = None
    """Top-k in validation. If the key is absent, `top_k`."""
    val_top_p: float | None = Field(default=None, gt=0, le=1)
    """Top-p in validation. By default, `top_p`."""
    colocated: ColocatedConfig = ColocatedConfig()
