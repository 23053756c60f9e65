"""The interface through which trainers and generators use workers, whether those are local or Ray actors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from nemo_rl.cluster.network import LOOPBACK
from nemo_rl.errors import RunError


@dataclass(frozen=True)
class Rank:
    """A worker's rank and device. The default `torch.distributed` process group spans its worker group."""

    index: int
    world_size: int
    device: torch.device
    address: str = LOOPBACK
    """The IP address at which the run's other workers can reach this worker's node."""


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a worker that has died or hangs. `cause` names the worker and says what happened."""

    cause: str


class Remote(Protocol):
    """A handle to one object on each worker of a group. A call runs on all ranks and returns results by rank."""

    @property
    def local(self) -> Any | None:
        """The object itself when the group is this process, else None."""

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method with the same arguments on every rank."""
        ...

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method with one tuple of arguments for each rank."""
        ...

    def scatter_to_survivors(self, method: str, args: Sequence[tuple[Any, ...]], together: int) -> list[Any]:
        """Like `scatter`, but a worker that is lost gives `Lost`, and the others finish their calls.

        Each `together` adjacent workers are lost as one. If the group holds other objects too, which would be lost
        with a worker, this raises as `scatter` does.
        """
        ...

    def replace_lost(self) -> None:
        """Start a worker in the place of each lost one, and create its object as at first. Other objects stay."""
        ...


class WorkerGroup(Protocol):
    """A set of worker processes with one device each. It can host several objects, such as a policy and an engine."""

    @property
    def size(self) -> int: ...

    @property
    def device_type(self) -> str:
        """The workers' torch device type, such as `cpu` or `cuda`."""
        ...

    @property
    def store(self) -> tuple[str, int] | None:
        """The address of the group's `TCPStore`, where other groups rendezvous with it. None inside the driver."""

    def create(self, factory: Callable[..., Any], *args: Any) -> Remote:
        """Run `factory(rank, *args)` on every worker, keep the objects there, and return a handle to them."""
        ...

    def reserved(self) -> AbstractContextManager[Any]:
        """Wait for the call that is under way, and keep other threads' calls back for the length of the block."""
        ...

    def interrupt(self, function: Callable[[], None]) -> None:
        """Run a quick function on every living worker, beside the call that is under way. This does not wait."""


class CPUWorker(Protocol):
    """A process beside the driver that holds one object. Calls block, and those of several threads run at once."""

    def create(self, factory: Callable[..., Any], *args: Any) -> None:
        """Run `factory(*args)` there, and keep the result."""
        ...

    def call(self, method: str, *args: Any) -> Any: ...

    def close(self) -> None:
        """End the process at once."""
        ...


@dataclass(frozen=True)
class Cluster:
    """A run's worker groups. When generation is colocated with training, both fields hold the same group."""

    training: WorkerGroup
    generation: WorkerGroup
    start_cpu_worker: Callable[[str], CPUWorker] | None = None
    """Starts a CPU worker with this name in messages. It is None in a run without Ray."""


class WorkerError(RunError):
    """A worker raised, died or hung. The message names its rank and the cause."""
