"""Runs one Ray node as one process tree: `python -m nemo_rl.cluster.node` prints the cluster's address and stays up.

It replaces `ray start` and the cluster that `ray.init()` starts. In Ray 2.61 both query cloud metadata addresses even
with the dashboard and usage statistics off. Their daemons also share the caller's process group, so a signal meant for
the driver would end them before it has saved a checkpoint.
"""

import argparse
import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import time

import psutil

from nemo_rl.cluster.network import raise_open_files_limit
from nemo_rl.cluster.quiet import debugging
from nemo_rl.cluster.ray_internals import start_node

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a Ray node until it gets SIGTERM.")
    parser.add_argument("--join", metavar="ADDRESS", help="the head's address; without it, this node is the head")
    parser.add_argument("--loopback", action="store_true", help="be reachable from this machine only")
    parser.add_argument("--parent", type=int, metavar="PID", help="also end when this parent process is gone")
    options = parser.parse_args()

    raise_open_files_limit()  # the head's daemons hold connections to every worker of the cluster
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in this tree, where they are found
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    with tempfile.TemporaryDirectory(prefix="nrl-", dir=_scratch(), ignore_cleanup_errors=True) as private:
        folder = os.path.join(private, "r")  # Ray opens the folder that it is given to every user
        try:
            with contextlib.redirect_stdout(sys.stderr):
                address, dead_daemons = start_node(options.join, folder, options.loopback, debugging())
            print(address, flush=True)
            while options.parent in (None, os.getppid()):
                if dead := dead_daemons():
                    sys.exit(f"Ray's {dead[0]} has died")
                time.sleep(0.2)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _kill_descendants()


def _scratch() -> str:
    """A short path for the node's files. Ray adds some 80 characters for its sockets, whose paths may have 107."""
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
