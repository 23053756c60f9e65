"""Starts a run's workers, and ends them."""

from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import plan, resolve_device
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig


@contextmanager
def start_cluster(cluster: ClusterConfig, colocated: ColocatedConfig | None = None) -> Iterator[Cluster]:
    """The workers that `cluster` describes."""
    if not plan(cluster, colocated).in_process:
        raise NotImplementedError("more than one worker")
    group = LocalGroup(resolve_device(cluster))
    yield Cluster(group, group)
