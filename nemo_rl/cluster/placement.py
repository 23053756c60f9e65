"""Divides the cluster between training and generation, and picks the device. Importing it loads no torch or Ray."""

import os
from dataclasses import dataclass

from nemo_rl.cluster import devices
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.errors import UserError

RESOURCES = "policy.generation.colocated.resources"


@dataclass(frozen=True)
class ResourcePool:
    """The nodes and the workers per node of one worker group. Ranks are contiguous by node."""

    num_nodes: int
    workers_per_node: int

    @property
    def size(self) -> int:
        return self.num_nodes * self.workers_per_node


@dataclass(frozen=True)
class Placement:
    """A run's training and generation resource pools. When they are colocated, both describe the same workers."""

    training: ResourcePool
    generation: ResourcePool
    colocated: bool
    nodes: tuple[tuple[int, int], ...]
    """For each node, its number of training workers and its number of non-colocated generation workers."""

    @property
    def training_workers(self) -> int:
        return self.training.size

    @property
    def generation_workers(self) -> int:
        return self.generation.size

    @property
    def in_process(self) -> bool:
        """Whether the run has a single worker, which lives in the driver."""
        return self.colocated and self.training.size == 1


def plan(cluster: ClusterConfig, colocated: ColocatedConfig | None = None) -> Placement:
    """Divide the cluster. A separate generation pool takes workers out of a single node, or whole nodes of several."""
    nodes, per_node = cluster.num_nodes, cluster.gpus_per_node
    if colocated is None or colocated.enabled:
        return Placement(ResourcePool(nodes, per_node), ResourcePool(nodes, per_node), True, ((per_node, 0),) * nodes)

    asked_nodes, asked_per_node = colocated.resources.num_nodes, colocated.resources.gpus_per_node
    if nodes == 1:
        if per_node == 1:
            raise UserError(
                "policy.generation.colocated.enabled=false needs a worker for training and one for generation, "
                "but cluster.gpus_per_node=1; raise it, or set policy.generation.colocated.enabled=true"
            )
        if asked_nodes not in (None, 1):
            raise UserError(f"{RESOURCES}.num_nodes={asked_nodes}, but cluster.num_nodes=1; use 1 or null")
        taken = _share("gpus_per_node", asked_per_node, per_node)
        return Placement(ResourcePool(1, per_node - taken), ResourcePool(1, taken), False, ((per_node - taken, taken),))

    taken = _share("num_nodes", asked_nodes, nodes)
    if asked_per_node not in (None, per_node):
        raise UserError(
            f"{RESOURCES}.gpus_per_node={asked_per_node}, but with several nodes generation takes whole nodes; "
            f"use {per_node}, as in cluster.gpus_per_node, or null"
        )
    layout = ((per_node, 0),) * (nodes - taken) + ((0, per_node),) * taken
    return Placement(ResourcePool(nodes - taken, per_node), ResourcePool(taken, per_node), False, layout)


def _share(key: str, asked: int | None, total: int) -> int:
    """Check that generation's share of `cluster.<key>` is given and leaves something for training."""
    choices = "1" if total == 2 else f"1 to {total - 1}"
    if asked is None:
        raise UserError(
            f"policy.generation.colocated.enabled=false needs {RESOURCES}.{key}, "
            f"generation's share of cluster.{key}={total}; use {choices}"
        )
    if asked >= total:
        raise UserError(f"{RESOURCES}.{key}={asked} leaves none of cluster.{key}={total} for training; use {choices}")
    return asked


def ray_address() -> str | None:
    """The address of the Ray cluster to join, if the user names one."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def resolve_device(cluster: ClusterConfig) -> str:
    """Resolve `cluster.device` to a torch device type, from this machine or from the Ray cluster at RAY_ADDRESS."""
    if cluster.device == "cpu":
        return "cpu"
    if (own := devices.accelerator()) and cluster.device in ("auto", own):
        return own
    address = ray_address()
    if (asked := cluster.device) != "auto":
        if address is None:
            lack = f"cluster.device={asked}, but this machine has no {asked.upper()} device"
            raise UserError(f"{lack}; use cluster.device=cpu or auto")
        return asked  # the cluster's devices are counted when they are reserved
    if address is None:
        return "cpu"
    import ray

    from nemo_rl.cluster.actors.session import connected

    with connected(address):
        resources = ray.cluster_resources()
    return next((kind for kind in ("cuda", "npu") if resources.get(devices.ray_resource(kind))), "cpu")
