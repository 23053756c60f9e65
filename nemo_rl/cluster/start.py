"""Starts a run's worker groups, inside the driver or on Ray, and shuts them down."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from nemo_rl.cluster import devices
from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import Placement, plan, ray_address, resolve_device
from nemo_rl.cluster.venvs import catalogue
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.errors import UserError


@contextmanager
def start_cluster(
    cluster: ClusterConfig, colocated: ColocatedConfig | None = None, extra: str | None = None
) -> Iterator[Cluster]:
    """Start the workers that `cluster` describes, for the length of a `with` block.

    Leaving the block kills them, so wait for their background work first. `extra` names the Python environment that the
    training workers need, which may be the driver's own. A single worker runs inside the driver, unless it needs
    another environment or a device that only another node has.
    """
    placement = plan(cluster, colocated)
    device_type = resolve_device(cluster)
    in_driver_venv = extra == catalogue.DRIVER and extra not in catalogue.checkouts() and find_spec("nemo_automodel")
    venv = catalogue.venv(extra, device_type) if extra and not in_driver_venv else None
    if placement.in_process and not venv and device_type in ("cpu", devices.accelerator()):
        group = LocalGroup(device_type)
        yield Cluster(group, group)
        return
    if ray_address() is None:
        _check_this_machine(cluster, device_type)
    with ExitStack() as stack:
        yield _start_on_ray(stack, cluster, placement, device_type, venv)


def _check_this_machine(cluster: ClusterConfig, device_type: str) -> None:
    if cluster.num_nodes > 1:
        raise UserError(
            f"cluster.num_nodes={cluster.num_nodes} needs a Ray cluster, and RAY_ADDRESS is not set; "
            "set it, submit the run with ray.sub, or use cluster.num_nodes=1"
        )
    if device_type != "cpu" and cluster.gpus_per_node > (found := devices.count(device_type)):
        raise UserError(
            f"cluster.gpus_per_node={cluster.gpus_per_node}, but this machine has {found}; "
            f"use at most {found}, or cluster.device=cpu"
        )


def _start_on_ray(
    stack: ExitStack, cluster: ClusterConfig, placement: Placement, device_type: str, venv: catalogue.Venv | None
) -> Cluster:
    # Imported here so that a run with one worker never loads Ray.
    from nemo_rl.cluster.actors.cpu_worker import RayCPUWorker
    from nemo_rl.cluster.actors.group import RayGroup
    from nemo_rl.cluster.actors.reservation import reserve
    from nemo_rl.cluster.actors.session import connected

    stack.enter_context(connected(ray_address()))
    reserved = stack.enter_context(reserve(placement, device_type, cluster))
    groups: list[RayGroup] = []
    for pool, name in enumerate(["training"] if placement.colocated else ["training", "generation"]):
        bundles = [bundle for bundle, node in enumerate(placement.nodes) for _ in range(node[pool])]
        groups.append(RayGroup(name, bundles, reserved, device_type, cluster, venv if name == "training" else None))
        stack.callback(groups[-1].close)
    for group in groups:
        group.begin_joining(placement)
    for group in groups:
        group.finish_joining()
    return Cluster(groups[0], groups[-1], lambda name: RayCPUWorker(name, cluster.hang_timeout_s))
