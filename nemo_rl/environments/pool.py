"""A pool of subprocesses that run a scorer, so that one that hangs or crashes can be killed and replaced."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl.cluster.child_process import ChildDied, ChildProcess
from nemo_rl.cluster.devices import usable_cpus
from nemo_rl.errors import RunError, UserError

GRACE_SECONDS = 2.0
MAX_FAILED_BATCHES = 3

type Setup = Callable[[], Callable[[Any], Any]]


@dataclass(frozen=True)
class ScoringFailure:
    """Takes the place of an item's result when it could not be scored. `reason` continues "the scorer ..."."""

    reason: str


class ConsecutiveFailures:
    """A thread-safe count of how many batches or steps in a row have failed."""

    def __init__(self) -> None:
        self._count, self._lock = 0, threading.Lock()

    def add(self, failed: bool) -> int:
        """Record one result and return the count, which a success resets to 0."""
        with self._lock:
            self._count = self._count + 1 if failed else 0
            return self._count


class ScorerPool:
    """Applies a function to items in `size` processes. Several threads may use it at once, and are served in order.

    `setup` is pickled and called once in each process, where it returns the function. A `UserError` from either is
    raised in the caller. `timeout` is the seconds allowed for one item, or a function that gives them for an item;
    time in the queue and in start-up does not count. `key` is the environment's recipe key, for messages.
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
        self.size = min(size, usable_cpus()) if one_per_core else size
        self._key, self._setup, self._timeout, self._startup_timeout = key, setup, timeout, startup_timeout
        self._lock = threading.Lock()
        self._closed = False
        self._processes = [_ScorerProcess(_ScorerServer) for _ in range(self.size)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.size):
            self._idle.put(slot)
        # There is one thread for each process, so a thread never waits for a slot.
        self._threads = ThreadPoolExecutor(self.size, thread_name_prefix=key)

    def start(self) -> None:
        """Run `setup` now, so that its errors come before any costly work. Otherwise the first items run it."""
        try:
            list(self._threads.map(self._ready_process, range(self.size)))
        except BaseException:
            self.close()
            raise

    def map(self, items: Iterable[Any]) -> list[Any]:
        """Return each item's result or `ScoringFailure`, in order. Raises `RunError` as soon as the pool is closed."""
        try:
            return list(self._threads.map(self._run, items))
        finally:
            # Closing shows as a failed item, a cancelled one or a failed start. None of them is the scorer's fault.
            self._require_open()

    def close(self) -> None:
        """Kill the busy processes at once, and give the idle ones `GRACE_SECONDS` to exit."""
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.disconnect()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.kill(GRACE_SECONDS)

    def _require_open(self) -> None:
        if self._closed:
            raise RunError(f"{self._key} has been closed") from None

    def _run(self, item: Any) -> Any:
        slot = self._idle.get()
        try:
            timeout = self._timeout(item) if callable(self._timeout) else self._timeout
            return self._ready_process(slot).try_call("score", item, timeout)
        finally:
            self._idle.put(slot)

    def _ready_process(self, slot: int) -> "_ScorerProcess":
        """Return the slot's process, after replacing it if it has died and running `setup` if it is new."""
        with self._lock:
            self._require_open()
            if self._processes[slot].popen.poll() is not None:
                self._processes[slot].kill()
                self._processes[slot] = _ScorerProcess(_ScorerServer)
        process = self._processes[slot]
        if not process.ready and (failure := process.try_call("start", self._setup, self._startup_timeout)):
            raise UserError(
                f"{self._key}: the scorer {failure.reason} while it was starting; "
                f"if it is only slow to load, raise {self._key}.startup_timeout_seconds"
            )
        process.ready = True
        return process


class DriverPool:
    """Has the methods of `ScorerPool`, but calls the function in this process, on the caller's thread, one at a time.

    `setup` is given a function that awaits a coroutine. The loop has a thread of its own, since the caller's may
    already run one, as a notebook's does.
    """

    size = 1

    def __init__(self, setup: Callable[[Callable[[Coroutine], Any]], Callable[[Any], Any]]) -> None:
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._function = setup(self._wait_for)

    def map(self, items: Iterable[Any]) -> list[Any]:
        with self._lock:
            return [self._function(item) for item in items]

    def close(self) -> None:
        self._stack.close()

    def _wait_for(self, coroutine: Coroutine) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop, closed = asyncio.new_event_loop(), asyncio.Event()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # on exit, it cancels what is still running
                runner.run(closed.wait())

        threading.Thread(target=serve, name="nemo_rl reward", daemon=True).start()
        self._stack.callback(loop.call_soon_threadsafe, closed.set)
        return loop


class _ScorerProcess(ChildProcess):
    """The pool's handle on one scorer process. `ready` says whether its setup has run."""

    ready = False

    def try_call(self, method: str, argument: Any, timeout: float) -> Any:
        """Like `call`, but a time-out or a crash is returned as a `ScoringFailure`."""
        try:
            return self.call(method, argument, timeout=timeout)
        except TimeoutError:
            return ScoringFailure(f"took over {timeout:g} s")
        except ChildDied as error:
            return ScoringFailure(str(error))


class _ScorerServer:
    """The object inside a scorer process."""

    def start(self, setup: Setup) -> None:
        self.score = setup()
