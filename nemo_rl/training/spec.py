"""What passes between a Trainer and its workers."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError


@dataclass(frozen=True)
class ModelSpec:
    """`seed` decides weights that no file holds. A `frozen` model has no optimizer and no fp32 masters.

    With `random_adapters`, LoRA's B does not start at zero, where it would hide any fault in the adapter.
    """

    policy: PolicyConfig
    config: PreTrainedConfig
    seed: int = 0
    scalar_head: bool = False
    frozen: bool = False
    random_adapters: bool = False


# `refit` is in the compute precision and `export` in fp32, both with any adapter merged in.
type TensorKind = Literal["refit", "export", "masters", "gradients"]


@dataclass(frozen=True)
class Route:
    """The [n, k] experts that a layer's router chose for n tokens of a micro-batch."""

    layer: int
    tokens: Tensor
    experts: Tensor


@dataclass(frozen=True)
class Inference:
    """What one rank knows of one micro-batch."""

    outputs: dict[str, Tensor]
    routes: list[Route]


class OutOfMemory(RunError):
    """A worker ran out of memory in a micro-batch of so many tokens and units, with or without a gradient.

    If it has `recovered`, it has dropped what the pass left and can be called again. `report` is torch's message.
    """

    def __init__(self, tokens: int, units: int, gradient: bool, recovered: bool, report: str) -> None:
        super().__init__(tokens, units, gradient, recovered, report)  # from which pickle builds it again
        self.tokens, self.units, self.gradient, self.recovered = tokens, units, gradient, recovered
        self.report = report

    def __str__(self) -> str:
        return f"a worker ran out of memory in a micro-batch of {self.tokens} tokens: {self.report}"
