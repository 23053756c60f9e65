"""One Ray node as one process tree: `python -m nemo_rl.cluster.node` prints the cluster's address and stays up.

It stands in for `ray start` and for the cluster that `ray.init()` starts. In Ray 2.61 both query cloud metadata
addresses even with the dashboard and usage statistics off, and their daemons share the caller's process group, so a
signal meant for the driver would end them before it has saved a checkpoint.
"""

import argparse
import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import time
from typing import Any

import psutil

from nemo_rl.cluster.quiet import debugging

_PR_SET_CHILD_SUBREAPER = 36
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Ray would start an idle Python process for each core, and run workers at a low priority.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a Ray node until it gets SIGTERM.")
    parser.add_argument("--join", metavar="ADDRESS", help="the head's address; without it, this node is the head")
    parser.add_argument("--loopback", action="store_true", help="be reachable from this machine only")
    parser.add_argument("--parent", type=int, metavar="PID", help="also end when this parent process is gone")
    options = parser.parse_args()

    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if options.loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # else Ray swaps 127.0.0.1 for the outside address
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in this tree, where they are found
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    with tempfile.TemporaryDirectory(prefix="nrl-", dir=_scratch(), ignore_cleanup_errors=True) as folder:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                node = _start(options.join, folder)
            print(node.gcs_address, flush=True)
            while options.parent in (None, os.getppid()):
                if dead := [name for name, _ in node.dead_processes() if name in ("raylet", "gcs_server")]:
                    sys.exit(f"Ray's {dead[0]} has died")
                time.sleep(0.2)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _kill_descendants()


def _start(join: str | None, folder: str) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
            """With the dashboard off, this process would serve only to ask which cloud it is in."""

    parameters = RayParams(
        gcs_address=join,
        temp_dir=folder,
        resources={"TPU": 0},  # detecting TPUs would query a metadata address too
        object_store_memory=min(psutil.virtual_memory().total // 10, 8 << 30),  # what does not fit spills to disk
        include_dashboard=False,
        include_log_monitor=debugging(),  # pyright: ignore[reportArgumentType]
        no_monitor=True,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    return NodeWithoutDashboard(parameters, head=join is None, shutdown_at_exit=False)


def _scratch() -> str:
    """Ray adds some 80 characters to this path for its Unix sockets, whose paths may have 107."""
    default = tempfile.gettempdir()
    return os.environ.get("RAY_TMPDIR") or (default if len(default) <= 24 else "/tmp")


def _kill_descendants() -> None:
    deadline = time.monotonic() + 30
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


if __name__ == "__main__":
    main()
