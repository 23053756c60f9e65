"""Describes how to run a hosted engine, in the same terms for every back end, and has the checks that they share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transformers import PreTrainedConfig

from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.hosted.fp8 import FP8Weights
from nemo_rl.models import quirks


@dataclass(frozen=True)
class EngineContext:
    """The input of a back end's `plan` function: the recipe, the model's config, the device type and the workers."""

    policy: PolicyConfig
    config: PreTrainedConfig | None
    device: str
    pool: ResourcePool

    @property
    def key(self) -> str:
        """The recipe's key for the `generation` section, for messages."""
        return self.policy.key("generation")

    def load_format(self, asked: str | None) -> str:
        """The engine's `load_format`. It is `dummy` where possible, since a refit comes before the first sample."""
        return asked or ("auto" if self.config and quirks.engine_reads_files(self.config) else "dummy")

    def layout_problems(self, keys: str, size: int, tp_key: str, tp: int) -> Iterator[str]:
        """Check that replicas of `size` workers fit the nodes, and that `tp` divides the attention heads.

        For messages, `keys` names the recipe keys whose product is `size`, and `tp_key` names the one that holds `tp`.
        """
        if (pool := self.pool).size % size:
            yield (
                f"one engine takes {size} workers ({self.key}.{keys}), which does not divide the {pool.size} that "
                f"generate; lower it, or set cluster.gpus_per_node to a multiple of {size}"
            )
        elif pool.workers_per_node % size and size % pool.workers_per_node:
            yield (
                f"one engine takes {size} workers ({self.key}.{keys}), so it would begin in the middle of a node "
                f"of {pool.workers_per_node}; use a divisor or a multiple of that"
            )
        if self.config and (heads := quirks.heads(self.config)[0]) % tp:
            yield f"{self.key}.{tp_key}={tp} does not divide the model's {heads} attention heads; use a divisor"

    def half_precision_problems(self, title: str, precision: str | None) -> Iterator[str]:
        """Refuse float32 on a GPU, for a back end whose kernels have only half precision."""
        if self.device == "cuda" and (precision or self.policy.precision) == "float32":
            yield f"{title}'s kernels do not compute in float32; override with {self.key}.backend=vllm"

    def family_problems(self, title: str, families: str) -> Iterator[str]:
        """Refuse the model types in `families`, whose class in the back end a refit cannot fill."""
        if self.config and self.config.model_type in families.split():
            yield (
                f"{title} cannot take new weights for a `{self.config.model_type}` model; "
                f"override with {self.key}.backend=builtin"
            )

    def overridden(self, section: str, kwargs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[str]:
        """Refuse the user's `kwargs` that would change an argument in `ours`. None there stands for any value."""
        for name in (name for name in kwargs if name in ours and (ours[name] is None or ours[name] != kwargs[name])):
            yield f"{self.key}.{section}.{name} is set from other keys of the recipe, or is fixed; remove it"


@dataclass(frozen=True)
class EnginePlan:
    """How to run a back end's engine for a recipe, and what that engine supports.

    Attributes:
        title: the back end's name in messages.
        engine: the `Engine` class, by dotted path or `file.py:name`.
        extra: the name of its Python environment, or None for the driver's.
        size: the number of workers in one replica of the engine.
        processes: with `node`, a replica has one process on each node, and only the first takes calls. With
            `worker`, each worker has one, and all take every call in lockstep (SPMD).
        precision: the engine's own precision, or None for the policy's.
        max_length: the engine's own limit on a sample's tokens, if the recipe gives one.
        filters: whether its log-probs account for top-k and top-p.
        tempers: whether its log-probs account for the temperature.
        options: the back end's own arguments, which reach the engine as `Launch.options`.
        variables: environment variables for its process.
        problems: a message for each reason why the recipe cannot run on it.
        fp8: the weights that a refit quantises before the engine gets them.
    """

    title: str
    engine: str
    extra: str | None = None
    size: int = 1
    processes: Literal["node", "worker"] = "node"
    precision: str | None = None
    max_length: int | None = None
    filters: bool = True
    tempers: bool = True
    takes_images: bool = False
    takes_bad_words: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    fp8: FP8Weights | None = None
