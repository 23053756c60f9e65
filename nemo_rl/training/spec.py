"""The data that passes between a trainer on the driver and its workers."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError


@dataclass(frozen=True)
class ModelSpec:
    """Describes the model that a worker builds.

    `seed` initialises the weights that no file holds. A model with a `scalar_head` is a reward or value model. A
    `frozen` model has no optimizer and no fp32 master weights. With `random_adapters`, LoRA's B matrix starts at random
    values, because zeros would hide any fault in the adapter from a parity check. A model that `continues_adapter`
    started from an adapter, and trains that. Its checkpoints have the optimizer's state only with `save_optimizer`.
    """

    policy: PolicyConfig
    config: PreTrainedConfig
    seed: int = 0
    scalar_head: bool = False
    frozen: bool = False
    random_adapters: bool = False
    continues_adapter: bool = False
    save_optimizer: bool = True

    @property
    def mtp_layers(self) -> int:
        """The number of multi-token prediction layers that are built beside the model."""
        return 0 if self.frozen else self.policy.megatron_cfg.mtp_layers


# Which tensors a worker is asked for. `refit` is the weights in the compute precision and `export` the weights in fp32,
# both with any LoRA adapter merged in. `masters` is the fp32 weights as they are trained, with adapters kept apart.
# `base` is the frozen weights as they are stored, and `adapter` the trained ones in the compute precision.
type TensorKind = Literal["refit", "export", "masters", "gradients", "base", "adapter"]


@dataclass(frozen=True)
class Route:
    """The [n, k] `experts` that one layer's router chose for the [n] `tokens` of a micro-batch."""

    layer: int
    tokens: Tensor
    experts: Tensor


@dataclass(frozen=True)
class Inference:
    """One rank's results for one micro-batch: the head's outputs, and the choices of its routers."""

    outputs: dict[str, Tensor]
    routes: list[Route]


class OutOfMemory(RunError):
    """A worker ran out of memory in a micro-batch with this many `tokens` and `units` (samples or pairs).

    `gradient` says whether the pass had a backward half. If the worker has `recovered`, it has discarded the pass's
    state and can be called again. `report` is torch's message.
    """

    def __init__(self, tokens: int, units: int, gradient: bool, recovered: bool, report: str) -> None:
        super().__init__(tokens, units, gradient, recovered, report)  # pickle rebuilds the error from these
        self.tokens, self.units, self.gradient, self.recovered = tokens, units, gradient, recovered
        self.report = report

    def __str__(self) -> str:
        return f"a worker ran out of memory in a micro-batch of {self.tokens} tokens: {self.report}"
