"""Processes that run a scorer and can be killed.

They are plain subprocesses. `multiprocessing` would either fork a driver full of threads or import the driver's
main module, and torch with it, in each one.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import RunError, UserError

GRACE_SECONDS = 2.0
MAX_LOST_BATCHES = 3

_SERVE = "import sys; sys.path[:] = sys.argv[2:]; from nemo_rl.environments.pool import serve; serve(int(sys.argv[1]))"
# The read returns when the driver is gone, however it went. A thread in the scorer could not do this job while
# sympy holds the GIL, and PR_SET_PDEATHSIG fires as soon as the thread that started the process ends.
_WATCH = "read _; kill -s KILL -- -$$"

type Setup = Callable[[], Callable[[Any], Any]]


@dataclass(frozen=True)
class Lost:
    """Stands for the result of an item whose process timed out or died."""

    reason: str


class Streak:
    """Counts the batches in a row in which nothing was scored."""

    def __init__(self) -> None:
        self._count, self._lock = 0, threading.Lock()

    def add(self, lost: bool) -> int:
        with self._lock:
            self._count = self._count + 1 if lost else 0
            return self._count


class Pool:
    """Applies a function to items in `size` processes. Threads may use it at once, and are served in order.

    `setup` is pickled and called once in each process, where it returns the function. A `UserError` from either is
    raised in the caller. An item's `timeout`, which may depend on it, runs from when a ready process is handed it.
    """

    def __init__(
        self,
        key: str,
        setup: Setup,
        size: int,
        timeout: float | Callable[[Any], float],
        startup_timeout: float,
        *,
        one_per_core: bool = True,
    ) -> None:
        self.size = min(size, len(os.sched_getaffinity(0))) if one_per_core else size
        self._key, self._setup, self._timeout, self._startup_timeout = key, setup, timeout, startup_timeout
        self._lock = threading.Lock()
        self._closed = False
        self._processes = [_Process() for _ in range(self.size)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.size):
            self._idle.put(slot)
        # One thread for each process, so a thread never waits for a slot.
        self._threads = ThreadPoolExecutor(self.size, thread_name_prefix=key)

    def start(self) -> None:
        """Run `setup` now, so that its errors come before any costly work. Otherwise the first items run it."""
        try:
            list(self._threads.map(self._ready, range(self.size)))
        except BaseException:
            self.close()
            raise

    def map(self, items: Iterable[Any]) -> list[Any]:
        """The result for each item, in order, or `Lost`. Raises RunError as soon as the pool is closed."""
        try:
            return list(self._threads.map(self._run, items))
        finally:
            # Closing shows as a lost item, a cancelled one or a failed start. None of them is the scorer's fault.
            self._require_open()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.hang_up()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.end(GRACE_SECONDS)

    def _require_open(self) -> None:
        if self._closed:
            raise RunError(f"{self._key} has been closed") from None

    def _run(self, item: Any) -> Any:
        slot = self._idle.get()
        try:
            return self._ready(slot).ask(item, self._timeout(item) if callable(self._timeout) else self._timeout)
        finally:
            self._idle.put(slot)

    def _ready(self, slot: int) -> "_Process":
        with self._lock:
            self._require_open()
            if not self._processes[slot].alive:
                self._processes[slot].end()
                self._processes[slot] = _Process()
        process = self._processes[slot]
        if not process.ready:
            if isinstance(lost := process.ask(self._setup, self._startup_timeout), Lost):
                raise UserError(
                    f"{self._key}: the scorer {lost.reason} while it was starting; "
                    f"if it is only slow to load, raise {self._key}.startup_timeout_seconds"
                )
            process.ready = True
        return process


class _Process:
    """A scorer and its watchdog, in a process group of their own so that the scorer's children end with it."""

    def __init__(self) -> None:
        self.ready = self._hung_up = False
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCH], stdin=subprocess.PIPE, process_group=0)
        with theirs:
            self._scorer = subprocess.Popen(
                [sys.executable, "-u", "-c", _SERVE, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )

    @property
    def alive(self) -> bool:
        return self._scorer.poll() is None

    def ask(self, request: Any, timeout: float) -> Any:
        self._socket.settimeout(timeout)
        try:
            self._socket.sendall(pickle.dumps(request))
            reply = pickle.load(self._replies)
        except TimeoutError:
            self.end()
            return Lost(f"took over {timeout:g} s")
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.end(0 if self._hung_up else GRACE_SECONDS)
            return Lost(f"died of signal {-status}" if status < 0 else f"exited with status {status}")
        if isinstance(reply, UserError):
            raise reply
        return reply

    def hang_up(self) -> None:
        """Wake a thread that waits in `ask`, and let an idle scorer exit in the usual way, flushing its files."""
        self._hung_up = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self, grace: float = 0) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._scorer.wait(grace)
        if self._watchdog.returncode is None:  # until it is reaped, no other group can have this id
            os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        self._scorer.kill()  # in case it has left the group
        self._replies.close()
        self._socket.close()
        return self._scorer.wait()


def serve(descriptor: int) -> None:
    """A scorer process's loop: the first request is the setup, and the rest are items."""
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    function = None
    with socket.socket(fileno=descriptor) as driver, driver.makefile("rb") as requests:
        try:
            while True:
                request = pickle.load(requests)
                try:
                    if function is None:
                        function, reply = request(), None
                    else:
                        reply = function(request)
                except UserError as error:
                    reply = error
                driver.sendall(pickle.dumps(reply))
        except (EOFError, ConnectionError):
            return
