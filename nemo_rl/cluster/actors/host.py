"""The work of a Ray worker: it joins its process group, then holds objects and runs their methods.

torch is imported only in `join`, after the visible devices and the number of threads have been set.
"""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray

from nemo_rl.cluster import devices, network, ray_internals
from nemo_rl.cluster.quiet import silence_libraries

# The driver detects hangs itself. A rank may rightly wait in a collective for as long as another one works.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class WorkerInfo:
    """Where Ray has placed a worker. `started` is its process's creation time, and `stderr` the path of its log."""

    node_id: str
    hostname: str
    address: str
    pid: int
    started: float
    gpus: list[str]
    stderr: str


@dataclass(frozen=True)
class RankAssignment:
    """What the driver tells a worker so that it can join its process group."""

    rank: int
    world_size: int
    workers_per_node: int
    device_type: str
    gpus: list[str]
    """The group's GPUs on this node, in rank order. Empty on a CPU."""
    store: tuple[str, int]
    single_node: bool
    workers_on_node: int
    """The number of workers of all groups on this node, which share its cores."""
    threads: int | None


class WorkerHost:
    """The methods that the driver runs on a worker. The objects that it holds are keyed by numbers from the driver."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._listener: socket.socket | None = None
        self._rank: Any = None

    def info(self) -> WorkerInfo:
        return WorkerInfo(
            node_id=ray.get_runtime_context().get_node_id(),
            hostname=socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            gpus=[str(gpu) for ids in ray.get_runtime_context().get_accelerator_ids().values() for gpu in ids],
            stderr=os.path.realpath("/proc/self/fd/2"),
        )

    def listen(self, address: str | None) -> int | None:
        """Bind a free port for the group's `TCPStore` and return it. A rank that is given no address does nothing.

        The socket stays open until the store takes it over, so no other process can take the port in between.
        """
        if address is None:
            return None
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        return self._listener.getsockname()[1]

    def join(self, job: RankAssignment) -> None:
        """Set up this process's environment and device, and initialise `torch.distributed`.

        A worker joins again when another has been replaced.
        """
        local_rank = job.rank % job.workers_per_node
        threads = job.threads or max(1, _cores() // job.workers_on_node)
        os.environ.update(
            RANK=str(job.rank),
            WORLD_SIZE=str(job.world_size),
            LOCAL_RANK=str(local_rank),
            LOCAL_WORLD_SIZE=str(job.workers_per_node),
            OMP_NUM_THREADS=str(threads),
        )
        # Ray shows an actor its own GPU alone, but NCCL needs to see its peers' to use NVLink.
        os.environ[devices.visibility_variable(job.device_type)] = ",".join(job.gpus)
        if job.single_node:
            network.stay_on_loopback()
        else:
            network.use_interface_of(ray.util.get_node_ip_address())
        network.raise_open_files_limit()  # the node may come from `ray start`
        if job.gpus:  # every subgroup has gloo beside NCCL, and few ever use it
            network.connect_gloo_lazily()
            # An error on any NCCL group, such as a link to a lost engine, asks all ranks that share its store for a
            # dump. Eight minutes after that dump, the default group's monitor would end each of them.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        silence_libraries()

        import torch
        import torch.distributed as dist

        from nemo_rl.cluster.interface import Rank

        if dist.is_initialized():  # `destroy_process_group` would wait for the lost worker's share of a collective
            dist.distributed_c10d._abort_process_group()
        torch.set_num_threads(threads)
        device = torch.device(job.device_type, local_rank) if job.gpus else torch.device("cpu")
        if job.gpus:
            torch.accelerator.set_device_index(device)
        listener = self._listener.detach() if self._listener else None
        store = dist.TCPStore(*job.store, job.world_size, job.rank == 0, _COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        # Gloo beside NCCL carries CPU tensors: offloaded gradients, and the plans of background checkpoints.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}" if job.gpus else "gloo"
        dist.init_process_group(
            backend, store=store, rank=job.rank, world_size=job.world_size, timeout=_COLLECTIVE_TIMEOUT
        )
        address = network.LOOPBACK if job.single_node else ray.util.get_node_ip_address()
        self._rank = Rank(job.rank, job.world_size, device, address)

    def create(self, key: int, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if key not in self._objects:  # it is sent again for the sake of a worker that replaces a lost one
            self._objects[key] = factory(self._rank, *args)

    def call(self, key: int, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._objects[key], method)(*args)

    def release(self, keys: list[int]) -> None:
        for key in keys:
            self._objects.pop(key, None)  # absent where `create` failed
        gc.collect()  # a sharded model is full of cycles


def _cores() -> int:
    """The physical cores that this process may use, within its CPU affinity and its container's quota."""
    allowed = min(ray_internals.cpu_quota(), devices.usable_cpus())
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
