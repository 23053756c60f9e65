"""What a Ray worker does: join its group, then keep objects and run their methods. Imports torch only in `join`."""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray

from nemo_rl.cluster import devices, network
from nemo_rl.cluster.quiet import silence_libraries

# The driver times hangs. A rank may rightly wait in a collective for as long as another one works.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Seat:
    """Where Ray has put a worker."""

    node_id: str
    hostname: str
    address: str
    pid: int
    started: float
    gpus: list[str]
    stderr: str


@dataclass(frozen=True)
class Assignment:
    """What a worker needs to know to join its group."""

    rank: int
    world_size: int
    workers_per_node: int
    device_type: str
    gpus: list[str]
    """The group's GPUs on this node, in rank order. Empty on a CPU."""
    store: tuple[str, int]
    single_node: bool
    neighbours: int
    """Workers of every group on this node, which share its cores."""
    threads: int | None


class Host:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._listener: socket.socket | None = None
        self._rank: Any = None

    def seat(self) -> Seat:
        return Seat(
            node_id=ray.get_runtime_context().get_node_id(),
            hostname=socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            gpus=[str(gpu) for ids in ray.get_runtime_context().get_accelerator_ids().values() for gpu in ids],
            stderr=os.path.realpath("/proc/self/fd/2"),
        )

    def listen(self, address: str | None) -> int | None:
        """Open the port of the group's store, on the rank that is given an address. Holding it rules out a race."""
        if address is None:
            return None
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        return self._listener.getsockname()[1]

    def join(self, job: Assignment) -> None:
        local_rank = job.rank % job.workers_per_node
        threads = job.threads or max(1, _cores() // job.neighbours)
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
        silence_libraries()

        import torch
        import torch.distributed as dist

        from nemo_rl.cluster.interface import Rank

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
        self._objects[key] = factory(self._rank, *args)

    def call(self, key: int, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._objects[key], method)(*args)

    def release(self, keys: list[int]) -> None:
        for key in keys:
            self._objects.pop(key, None)  # absent where `create` failed
        gc.collect()  # a sharded model is full of cycles


def _cores() -> int:
    from ray._private.utils import get_num_cpus  # knows a container's quota

    allowed = min(int(get_num_cpus(override_docker_cpu_warning=True)), len(os.sched_getaffinity(0)))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
