"""The Ray actor behind each worker. Calls run in a second thread, so the actor can always report to the driver."""

import contextlib
import logging
import queue
import re
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from logging.handlers import QueueHandler

import ray

from nemo_rl.cluster import progress
from nemo_rl.cluster.actors import serialization
from nemo_rl.cluster.actors.driver_context import DriverContext
from nemo_rl.cluster.actors.host import WorkerHost
from nemo_rl.cluster.actors.stall import StackSnapshot, snapshot
from nemo_rl.cluster.quiet import debugging
from nemo_rl.errors import RunError, UserError

POLL_S = 0.5
_PEER_LOST = re.compile(
    r"Connection (reset|closed) by peer|Broken pipe|Read error|remote process exit|DistNetworkError|NCCL communicator"
)


@dataclass(frozen=True)
class WorkerFailure:
    """An exception that a worker raised, in a form that can be sent to the driver."""

    summary: str
    traceback: str
    original: serialization.Payload | None
    """The exception itself, if it is a `UserError` or a `RunError`."""
    peer_lost: bool
    """Whether it is a broken connection, which is usually only the consequence of another rank's failure."""


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's answer to a poll. `outcome` is set once the job has ended, and `snapshot` while it is running.

    `ticks` is its progress in this job, and `logs` has the logger name, level and message of each record since the last
    poll. `reports` has what the job has passed to `progress.report` in that time.
    """

    ticks: int = 0
    outcome: serialization.Payload | WorkerFailure | None = None
    snapshot: StackSnapshot | None = None
    logs: list[tuple[str, int, str]] = field(default_factory=list)
    reports: list[serialization.Payload] = field(default_factory=list)

    @property
    def payloads(self) -> list[serialization.Payload]:
        return [*self.reports, self.outcome] if isinstance(self.outcome, serialization.Payload) else self.reports


type Poll = tuple[WorkerStatus, dict[int, serialization.Payload]]
"""A status, and the values of the lasting handles in it."""


class WorkerActor:
    """Runs the methods of a `WorkerHost` in a background thread, one job at a time, while the driver polls it."""

    def __init__(self) -> None:
        self._host, self._earlier_ticks = WorkerHost(), 0
        self._jobs: queue.SimpleQueue[tuple[str, serialization.Payload, DriverContext]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[serialization.Payload | WorkerFailure] = queue.SimpleQueue()
        self._logs: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[serialization.Payload] = queue.SimpleQueue()
        self._logger = logging.getLogger("nemo_rl")
        self._logger.addHandler(QueueHandler(self._logs))
        # Every job runs in the same thread, because the CUDA device and the autograd mode belong to a thread.
        self._thread = threading.Thread(target=self._work, name="nemo_rl worker")
        self._thread.start()

    @ray.method(num_returns=2)
    def submit(self, method: str, args: serialization.Payload, context: DriverContext, patience_s: float) -> Poll:
        """Start a method of `WorkerHost` and return the first poll."""
        self._earlier_ticks = progress.ticks()
        self._jobs.put((method, args, context))
        return self._status(patience_s)

    @ray.method(num_returns=2)
    def poll(self, patience_s: float) -> Poll:
        return self._status(patience_s)

    def _status(self, patience_s: float) -> Poll:
        """Return the status when the job ends, within `POLL_S` seconds of any news, and else after `patience_s`."""
        outcome, deadline = None, time.monotonic() + patience_s
        while True:
            with contextlib.suppress(queue.Empty):
                outcome = self._outcomes.get(timeout=POLL_S)
            if outcome or self._reports.qsize() or self._logs.qsize() or time.monotonic() >= deadline:
                break
        where = None if outcome else snapshot(sys._current_frames()[self._thread.ident or 0])
        records = [self._logs.get() for _ in range(self._logs.qsize())]
        reports = [self._reports.get() for _ in range(self._reports.qsize())]
        ticks = progress.ticks() - self._earlier_ticks
        status = WorkerStatus(ticks, outcome, where, [(r.name, r.levelno, r.msg) for r in records], reports)
        return status, {key: own.lasting.pop(key) for own in status.payloads for key in list(own.lasting)}

    def interrupt(self, function: serialization.Payload) -> None:
        """Run a function at once, whatever the job's thread is doing."""
        serialization.unpack(function)()

    def _work(self) -> None:
        while True:
            self._outcomes.put(self._run(*self._jobs.get()))

    def _run(
        self, method: str, args: serialization.Payload, context: DriverContext
    ) -> serialization.Payload | WorkerFailure:
        try:
            context.adopt()
            self._logger.setLevel(logging.DEBUG if debugging() else logging.INFO)
            with progress.listening(lambda value: self._reports.put(serialization.pack(value))):
                return serialization.pack(getattr(self._host, method)(*serialization.unpack(args)))
        except BaseException as error:
            return failure_of(error)


def failure_of(error: BaseException) -> WorkerFailure:
    summary = traceback.format_exception_only(error)[0].strip()
    text = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, UserError | RunError):
        return WorkerFailure(summary, text, None, isinstance(error, RuntimeError) and bool(_PEER_LOST.search(summary)))
    try:
        serialization.unpack(original := serialization.pack(error))
    except Exception:  # a subclass with arguments of its own, which pickle cannot rebuild
        original = serialization.pack((UserError if isinstance(error, UserError) else RunError)(str(error)))
    return WorkerFailure(summary, text, original, False)
