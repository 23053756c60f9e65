"""Every use of Ray's private modules, attributes and settings, as of Ray 2.61. No other module may touch them.

`tests/cluster/test_ray_internals.py` fails when Ray changes one of them. Each function imports Ray itself, so that
importing this module stays cheap.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

NODE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Ray would start an idle Python process for each core, and run workers at a low priority.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}
_LEAST_SHARED_BYTES = 1 << 30


def start_node(
    join: str | None, folder: str, loopback: bool, forward_logs: bool
) -> tuple[str, Callable[[], list[str]]]:
    """Start a Ray node's daemons as children of this process, which must not have imported Ray yet.

    The node is the head unless `join` gives the head's address. It keeps its files in `folder`. Returns the cluster's
    address, and a function that names those of the node's essential daemons that have died.
    """
    os.environ.update(NODE_SETTINGS | os.environ)
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # else Ray swaps 127.0.0.1 for the outside address
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
            """Start nothing. With the dashboard off, this process would only query cloud metadata addresses."""

    parameters = RayParams(
        gcs_address=join,
        temp_dir=folder,
        object_store_memory=object_store_size()[0],
        resources={"TPU": 0},  # detecting TPUs would query a metadata address too
        include_dashboard=False,
        include_log_monitor=forward_logs,  # pyright: ignore[reportArgumentType]
        no_monitor=True,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = NodeWithoutDashboard(parameters, head=join is None, shutdown_at_exit=False)
    return node.gcs_address, lambda: [name for name, _ in node.dead_processes() if name in ("raylet", "gcs_server")]


def object_store_size() -> tuple[int, bool]:
    """Return the bytes of a new node's object store, and whether Ray will put it on disk for want of shared memory.

    It is Ray's default, but leaves half of `/dev/shm` to NCCL and the engines unless that is too small to be of use.
    """
    from ray._private import utils

    size = utils.resolve_object_store_memory(utils.estimate_available_memory())
    if sys.platform != "linux":
        return size, False
    shared = utils.get_shared_memory_bytes()
    size = min(size, shared // 2) if shared >= _LEAST_SHARED_BYTES else size
    return size, size > shared


def patched_for_init(loopback: bool, print_errors: bool) -> ExitStack:
    """Switch off what `ray.init` does to a driver and has no argument for, until the returned context exits."""
    from ray._private import ray_constants
    from ray._private.authentication.authentication_utils import is_token_auth_enabled
    from ray._raylet import AuthenticationTokenLoader  # pyright: ignore[reportAttributeAccessIssue]

    if is_token_auth_enabled():
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold the token of an earlier connection
    with ExitStack() as patches:
        # Ray takes over SIGTERM twice, in Python and in C++, and the driver needs that signal to save a checkpoint.
        patches.enter_context(mock.patch("ray._private.utils.set_sigterm_handler"))
        patches.enter_context(mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        # Under `uv run`, Ray would upload the working folder and build an environment for each worker.
        patches.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if loopback:  # else Ray swaps 127.0.0.1 for the outside address
            patches.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        if not print_errors:  # Ray prints a paragraph of its own about each dead worker
            patches.enter_context(mock.patch("ray._private.worker.listen_error_messages"))
        return patches.pop_all()


def cpu_quota() -> int:
    """The number of CPUs that this machine has, or that its container's quota allows."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


def free_resources() -> dict[str, dict[str, float]]:
    """The resources that are not in use on each node of the connected cluster, by node id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def visibility_variable(resource: str) -> str:
    """The equivalent of CUDA_VISIBLE_DEVICES for the accelerator that Ray calls `resource`."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager: Any = get_accelerator_manager_for_resource(resource)
    return manager.get_visible_accelerator_ids_env_var()


def undecorated(target: Any) -> Any:
    """The class that `@ray.remote` was applied to, or `target` itself if it is not a Ray actor class."""
    return getattr(target, "__ray_actor_class__", target)
