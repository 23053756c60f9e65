"""Reserves a run's nodes as one Ray placement group, so that the run gets all of them or none."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group

from nemo_rl.cluster.devices import ray_resource
from nemo_rl.cluster.placement import Placement
from nemo_rl.cluster.ray_internals import free_resources
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

CPU_PER_WORKER = 1 / 16
"""The CPU share that each worker reserves. It is small, so that workers may outnumber cores."""
_NOTICE_S = 10.0


@contextmanager
def reserve(placement: Placement, device_type: str, config: ClusterConfig) -> Iterator[Any]:
    """Wait for a placement group whose bundle i holds all workers of `placement.nodes[i]`, and release it on exit."""
    kind = ray_resource(device_type)
    bundles = [{kind: sum(node)} | {"CPU": sum(node) * CPU_PER_WORKER} for node in placement.nodes]
    group = placement_group(bundles, "STRICT_SPREAD")
    try:
        started, told = time.monotonic(), False
        while not group.wait(1):
            waited = time.monotonic() - started
            if waited > config.placement_timeout_s:
                raise UserError(
                    f"{_shortfall(config, kind)}; gave up after {config.placement_timeout_s:g} s "
                    "(cluster.placement_timeout_s). Ask for less, or add or free nodes"
                )
            if waited > _NOTICE_S and not told:
                logger.warning("%s; waiting up to %g s", _shortfall(config, kind), config.placement_timeout_s)
                told = True
        yield group
    finally:
        remove_placement_group(group)


def _shortfall(config: ClusterConfig, kind: str) -> str:
    """Describe what the recipe asks for and what the cluster has free."""
    free = free_resources()
    nodes = [
        f"{node['NodeManagerHostname']} ({free.get(node['NodeID'], {}).get(kind, 0):g} "
        f"of {node['Resources'].get(kind, 0):g} {kind}s free)"
        for node in ray.nodes()
        if node["Alive"]
    ]
    return (
        f"cluster.num_nodes={config.num_nodes} and cluster.gpus_per_node={config.gpus_per_node} ask for "
        f"{config.num_nodes} × {config.gpus_per_node} {kind} workers, but the Ray cluster has "
        f"{len(nodes)} node{'s' * (len(nodes) != 1)}: {', '.join(nodes[:8])}{', …' * (len(nodes) > 8)}"
    )
