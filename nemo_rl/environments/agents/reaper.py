"""Ends the processes that agents have started, even those that left their process group, however the run ends."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import psutil

_MARK = "_NEMO_RL_STARTED_BY"


@contextlib.contextmanager
def reaping() -> Iterator[None]:
    """Mark the processes that start from now on, and have them killed when the block or this process ends."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as reaper:
        os.environ[_MARK] = mark
        try:
            yield
        finally:
            reaper.communicate(b"\n")  # Closing the pipe would not do, since a fork of this process may hold it open.


def _kill_marked(mark: str) -> None:
    marked = [own for own in psutil.process_iter(["environ"]) if (own.info["environ"] or {}).get(_MARK) == mark]
    for process in list(marked):  # A process that sets its title, as Ray's workers do, overwrites its variables.
        with contextlib.suppress(psutil.Error):
            marked += process.children(recursive=True)
    for process in marked:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__" and not os.fork():  # As an orphan, it is not killed with the host's descendants.
    sys.stdin.readline()  # It also returns when the host is gone.
    _kill_marked(sys.argv[1])
