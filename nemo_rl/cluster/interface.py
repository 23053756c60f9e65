"""Worker groups as trainers and generators see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from nemo_rl.cluster.network import LOOPBACK
from nemo_rl.errors import RunError


@dataclass(frozen=True)
class Rank:
    """A worker's place in its group. `torch.distributed` is initialised over the group."""

    index: int
    world_size: int
    device: torch.device
    address: str = LOOPBACK
    """Where the run's other workers reach this one's node."""


class Remote(Protocol):
    """One object on each worker of a group. Every call runs on all ranks and returns their results in rank order."""

    @property
    def local(self) -> Any | None:
        """The object itself when the group is this process, else None."""

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method with the same arguments on every rank."""
        ...

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method with one tuple of arguments for each rank."""
        ...


class WorkerGroup(Protocol):
    """Processes with one device each. A group hosts any number of objects: a policy, its reference, an engine."""

    @property
    def size(self) -> int: ...

    @property
    def device_type(self) -> str:
        """`cpu` or `cuda`."""
        ...

    @property
    def store(self) -> tuple[str, int] | None:
        """The address of the group's `TCPStore`, where other groups meet it. A group inside the driver has none."""

    def create(self, factory: Callable[..., Any], *args: Any) -> Remote:
        """Run `factory(rank, *args)` on every worker and keep the results there."""
        ...


@dataclass(frozen=True)
class Cluster:
    """A run's workers. When generation is colocated, both names hold the same group."""

    training: WorkerGroup
    generation: WorkerGroup


class WorkerError(RunError):
    """A worker raised, died or hung. The message names its rank and the cause."""
