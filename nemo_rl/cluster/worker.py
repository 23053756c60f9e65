"""The Ray actor. One thread works, while the actor's own thread stays free to tell the driver how it is going."""

import logging
import queue
import re
import sys
import threading
import traceback
from collections import deque
from dataclasses import dataclass, field

from nemo_rl.cluster import progress, wire
from nemo_rl.cluster.host import Host
from nemo_rl.cluster.quiet import debugging
from nemo_rl.cluster.stall import Position, position
from nemo_rl.cluster.surroundings import Surroundings
from nemo_rl.errors import RunError, UserError

POLL_S = 0.5
_PEER_LOST = re.compile(
    r"Connection (reset|closed) by peer|Broken pipe|Read error|remote process exit|DistNetworkError|NCCL communicator"
)


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    ours: wire.Parcel | None
    """The exception itself, if it is a `UserError` or a `RunError`."""
    peer_lost: bool
    """Whether it looks like the echo of another rank's failure."""


@dataclass(frozen=True)
class Report:
    """A worker's state. It has `outcome` once the job is over, and `position` until then."""

    ticks: int = 0
    outcome: wire.Parcel | Failure | None = None
    position: Position | None = None
    logs: list[tuple[str, int, str]] = field(default_factory=list)


class Worker:
    def __init__(self) -> None:
        self._host = Host()
        self._jobs: queue.SimpleQueue[tuple[str, wire.Parcel, Surroundings]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[wire.Parcel | Failure] = queue.SimpleQueue()
        self._logs = _Recorder()
        self._logger = logging.getLogger("nemo_rl")
        self._logger.addHandler(self._logs)
        # Always the same thread, because the CUDA device and the autograd mode belong to a thread.
        self._thread = threading.Thread(target=self._work, name="nemo_rl worker")
        self._thread.start()

    def submit(self, verb: str, args: wire.Parcel, surroundings: Surroundings) -> Report:
        """Start a method of `Host`."""
        self._jobs.put((verb, args, surroundings))
        return self.poll()

    def poll(self) -> Report:
        """Answers when the job ends, or after `POLL_S`."""
        try:
            outcome, where = self._outcomes.get(timeout=POLL_S), None
        except queue.Empty:
            outcome, where = None, position(sys._current_frames()[self._thread.ident or 0])
        records = self._logs.records
        return Report(progress.ticks(), outcome, where, [records.popleft() for _ in range(len(records))])

    def _work(self) -> None:
        while True:
            self._outcomes.put(self._run(*self._jobs.get()))

    def _run(self, verb: str, args: wire.Parcel, surroundings: Surroundings) -> wire.Parcel | Failure:
        try:
            surroundings.adopt()
            self._logger.setLevel(logging.DEBUG if debugging() else logging.INFO)
            return wire.pack(getattr(self._host, verb)(*wire.unpack(args)))
        except BaseException as error:
            return _failure(error)


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: deque[tuple[str, int, str]] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.records.append((record.name, record.levelno, self.format(record)))
        except Exception:
            self.handleError(record)


def _failure(error: BaseException) -> Failure:
    summary = traceback.format_exception_only(error)[0].strip()
    text = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, UserError | RunError):
        return Failure(summary, text, None, isinstance(error, RuntimeError) and bool(_PEER_LOST.search(summary)))
    try:
        wire.unpack(ours := wire.pack(error))
    except Exception:  # a subclass with arguments of its own, which pickle cannot rebuild
        ours = wire.pack((UserError if isinstance(error, UserError) else RunError)(str(error)))
    return Failure(summary, text, ours, False)
