"""What a recipe asks of a hosted engine, in the same terms for every back end."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transformers import PreTrainedConfig

from nemo_rl.cluster.placement import Pool
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models import quirks


@dataclass(frozen=True)
class Setting:
    """What a back end's `plan` reads."""

    policy: PolicyConfig
    config: PreTrainedConfig | None
    device: str
    pool: Pool

    def load_format(self, asked: str | None) -> str:
        """A refit comes before the first sample, so an engine need not read the model's files."""
        return asked or ("auto" if self.config and quirks.engine_reads_files(self.config) else "dummy")


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        engine: the `Engine` class, by dotted path or `file.py:name`.
        extra: its environment; None is the driver's.
        size: the workers of one replica.
        processes: which of them start a process. With `worker` all take every call, in lockstep; else only the first.
        filters: whether its log-probs account for top-k and top-p.
        tempers: whether they account for the temperature.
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


def layout_problems(setting: Setting, keys: str, size: int, tp_key: str, tp: int) -> Iterator[str]:
    """`keys` names the settings whose product is `size`."""
    pool = setting.pool
    if pool.size % size:
        yield (
            f"one engine takes {size} workers (policy.generation.{keys}), which does not divide the {pool.size} that "
            f"generate; lower it, or set cluster.gpus_per_node to a multiple of {size}"
        )
    elif pool.workers_per_node % size and size % pool.workers_per_node:
        yield (
            f"one engine takes {size} workers (policy.generation.{keys}), so it would begin in the middle of a node "
            f"of {pool.workers_per_node}; use a divisor or a multiple of that"
        )
    if setting.config and (heads := quirks.heads(setting.config)[0]) % tp:
        yield f"policy.generation.{tp_key}={tp} does not divide the model's {heads} attention heads; use a divisor"


def half_precision_problems(setting: Setting, title: str, precision: str | None) -> Iterator[str]:
    if setting.device == "cuda" and (precision or setting.policy.precision) == "float32":
        yield f"{title}'s kernels do not compute in float32; override with policy.generation.backend=vllm"


def overridden(section: str, kwargs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[str]:
    for name in kwargs.keys() & ours.keys():
        yield f"policy.generation.{section}.{name} is set from other keys of the recipe, or is fixed; remove it"
