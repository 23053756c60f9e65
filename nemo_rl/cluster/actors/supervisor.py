"""Runs calls on a group's Ray actors, and turns an exception, a death or a hang into one error that names the rank."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from ray.exceptions import OutOfMemoryError, RayError

from nemo_rl.cluster import progress
from nemo_rl.cluster.actors import serialization, stall
from nemo_rl.cluster.actors.actor import POLL_S, WorkerFailure, WorkerStatus
from nemo_rl.cluster.actors.driver_context import DriverContext
from nemo_rl.cluster.actors.host import WorkerInfo
from nemo_rl.cluster.interface import Lost, WorkerError
from nemo_rl.errors import RunError

_GRACE_S = 10.0
"""How long to look for the cause of a lost connection, and for stragglers to leave a collective after a failure."""


class Supervisor:
    """Runs one job at a time on a group's actors, and polls them until it ends. A job is one call on every rank."""

    def __init__(self, name: str, actors: list[Any]) -> None:
        self.name = name
        self.actors = actors
        self.workers: list[WorkerInfo] = []
        self.broken: RunError | None = None
        """The reason why no further job can run. An exception does not break the group if every rank leaves the job."""
        self.lost: dict[int, str] = {}
        """What has happened to each rank that has died or hangs. The group is broken while there are any."""
        self._job = _Job("", "", 0)

    def start(self, method: str, args: Sequence[Any], what: str, limit: tuple[str, float]) -> None:
        """Start a method of `WorkerHost`, with one payload of arguments for each rank.

        `what` names the job in messages. `limit` is the recipe key and the value of the seconds allowed without
        progress.
        """
        self._watch(until_failure=False)  # an earlier job may have been left on an error or an interrupt
        self._submit(method, args, what, limit)

    def _submit(self, method: str, args: Sequence[Any], what: str, limit: tuple[str, float]) -> None:
        self._job = _Job(what, *limit)
        context = DriverContext.here()
        self.broken = WorkerError(f"{what} was interrupted when only some {self.name} ranks had begun it")
        for rank, (actor, payload) in enumerate(zip(self.actors, args, strict=True)):
            if rank not in self.lost:
                self._job.expect(rank, actor.submit.remote(method, payload, context, self._job.patience_s))
        self.broken = None

    def finish(self) -> list[Any]:
        """Wait for the job and return its results in rank order, or raise the error that caused it to fail."""
        self._watch(until_failure=True)
        return self._results()

    def run_on_survivors(
        self, method: str, args: Sequence[Any], what: str, limit: tuple[str, float], end: Callable[[], None]
    ) -> list[Any]:
        """`start` and `finish` on the ranks that are not lost. A rank that is lost, or becomes so, gives `Lost`.

        After each loss, `end` must kill the lost ranks, so that no other waits for them. It may add more to `lost`.
        """
        try:
            self._outlast(end, until_failure=False)
            self._submit(method, args, what, limit)
            self._outlast(end, until_failure=True)
        finally:
            if self.lost:
                self.broken = self.broken or WorkerError(next(iter(self.lost.values())))
        return self._results()

    def _outlast(self, end: Callable[[], None], until_failure: bool) -> None:
        """`_watch`, but give up on lost ranks and go on with the others."""
        job = self._job
        while True:
            try:
                return self._watch(until_failure)
            except WorkerError:
                if not self.lost:
                    raise
            self.broken, job.last_progress = None, job.clock
            end()
            for rank in self.lost:
                job.pending.pop(rank, None)
                job.failures.pop(rank, None)

    def _results(self) -> list[Any]:
        job, lost = self._job, self.lost
        if job.failures:
            raise self._error(job)
        ranks = range(len(self.actors))
        return [Lost(lost[rank]) if rank in lost else serialization.unpack(job.results.pop(rank)) for rank in ranks]

    def _watch(self, until_failure: bool) -> None:
        """Poll until every rank has left the job, or with `until_failure`, until the cause of a failure is known."""
        job = self._job
        try:
            while job.pending and not self.broken:
                before = time.monotonic()
                futures.wait(job.pending.values(), POLL_S, futures.FIRST_COMPLETED)
                job.clock += min(time.monotonic() - before, 10 * POLL_S)  # time for which we were suspended is no hang
                for rank in [rank for rank, answer in job.pending.items() if answer.done()]:
                    self._receive(job, rank)
                if until_failure and job.cause_is_known():
                    return
                self.broken = self.broken or self._detect_hang(job)
        finally:
            job.flush_logs()
        if self.broken:
            raise type(self.broken)(*self.broken.args)

    def _receive(self, job: "_Job", rank: int) -> None:
        try:
            status: WorkerStatus = job.pending[rank].result()
        except RayError as error:
            died = self._lose(
                [rank], f"{self._label(rank)} died during {job.what}: {cause_of(error)}{self._stderr_tail(rank)}"
            )
            self.broken = self.broken or died
            return
        job.record(rank, status)
        if status.outcome is None:
            job.expect(rank, self.actors[rank].poll.remote(job.patience_s))
        else:
            del job.pending[rank]
        for report in status.reports:
            progress.report(serialization.unpack(report))

    def _error(self, job: "_Job") -> BaseException:
        rank, failure = job.first_cause()
        error = WorkerError(f"{self._label(rank)} failed during {job.what}: {failure.summary}\n\n{failure.traceback}")
        if failure.original is None:
            return error
        original = serialization.unpack(failure.original)
        original.__cause__ = error
        return original

    def _detect_hang(self, job: "_Job") -> WorkerError | None:
        """If the job has hung, return an error that blames the ranks which the others are waiting for."""
        if not job.pending:
            return None
        snapshots = {rank: job.snapshots.get(rank) for rank in job.pending}
        idle = job.clock - job.last_progress
        if (job.failures or self.lost) and idle > _GRACE_S and not stall.culprits(snapshots):
            if self.lost:
                return self._lose(job.pending, f"{self._label(min(job.pending))} waits in {job.what} for a lost worker")
            rank, failure = job.first_cause()
            left = f"{self._label(rank)} left the others in a collective of {job.what}: {failure.summary}"
            return self._lose(job.pending, left)

        quiet = {rank: job.clock - job.last_heard.get(rank, 0.0) for rank in job.pending}
        if max(idle, *quiet.values()) <= job.limit:
            return None
        # A stopped process also stops its peers, so it has been silent for about as long as they have been idle.
        if silent := [rank for rank, seconds in quiet.items() if seconds > max(job.limit / 2, 2 * POLL_S)]:
            blamed, verdict = silent, "has stopped answering (it is suspended, swapping or cut off)"
        elif blamed := stall.culprits(snapshots):
            verdict = "hangs"
        elif blamed := sorted(job.results):
            verdict = "returned without joining the collective in which the others wait"
        else:
            blamed, verdict = sorted(job.pending), "waits in a collective that never completes"
        lines = [f"{self._label(blamed[0])} {verdict}: no progress in {job.what} for {job.limit:g} s ({job.key})."]
        if blamed[1:]:
            lines.append(f"The same holds for {_ranks(blamed[1:])}.")
        by_stack: dict[str, list[int]] = {}
        for rank in sorted(snapshots, key=lambda rank: (rank not in blamed, rank)):
            if at := snapshots[rank]:
                by_stack.setdefault(at.stack, []).append(rank)
        lines += [f"Last seen on {_ranks(ranks)}:\n{stack}" for stack, ranks in list(by_stack.items())[:3]]
        return self._lose(job.pending.keys() & blamed or job.pending, "\n".join(lines))

    def _lose(self, ranks: Collection[int], cause: str) -> WorkerError:
        self.lost |= dict.fromkeys(ranks, cause)
        return WorkerError(cause)

    def _label(self, rank: int) -> str:
        label = f"{self.name} rank {rank}"
        if not self.workers:
            return label
        info = self.workers[rank]
        return f"{label} (pid {info.pid} on node {info.hostname}, {info.address})"

    def _stderr_tail(self, rank: int) -> str:
        """The end of a dead worker's stderr, where a native crash leaves its trace, if the file is on this node."""
        if not self.workers or not os.path.isfile(path := self.workers[rank].stderr):
            return ""
        lines = Path(path).read_text(errors="replace").splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith((":", "Extension modules"))]
        crash = next((index for index, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
        shown = lines[-10:] if crash is None else lines[crash : crash + 10]
        return "\nIts last output:\n" + "\n".join(shown) if shown else ""


class _Job:
    """What the driver knows about a running job. Times are seconds on `clock`, which starts at 0 with the job."""

    def __init__(self, what: str, key: str, limit: float) -> None:
        self.what, self.key, self.limit = what, key, limit
        self.patience_s = min(limit / 10, _GRACE_S / 2)  # each poll costs the driver over a millisecond
        self.clock = self.last_progress = 0.0
        self.pending: dict[int, futures.Future[WorkerStatus]] = {}
        self.last_heard: dict[int, float] = {}
        self.snapshots: dict[int, stall.StackSnapshot | None] = {}
        self.results: dict[int, serialization.Payload] = {}
        self.failures: dict[int, WorkerFailure] = {}
        self._lasting: dict[int, Any] = {}
        self._ticks: dict[int, int] = {}
        self._logged: set[tuple[str, int, str]] = set()
        self._deferred_logs: list[tuple[int, tuple[str, int, str]]] = []

    def expect(self, rank: int, poll: Sequence[Any]) -> None:
        """Wait for a poll's status. Its second result, the values of lasting handles, is never fetched here."""
        self.pending[rank], self._lasting[rank] = poll[0].future(), poll[1]

    def record(self, rank: int, status: WorkerStatus) -> None:
        for payload in status.payloads:
            payload.refs[:] = [self._lasting[rank] if reference is None else reference for reference in payload.refs]
        if status.outcome is not None or status.ticks != self._ticks.get(rank, 0):
            self.last_progress = self.clock
        self._ticks[rank], self.last_heard[rank], self.snapshots[rank] = status.ticks, self.clock, status.snapshot
        if isinstance(status.outcome, WorkerFailure):
            self.failures[rank] = status.outcome
        elif status.outcome is not None:
            self.results[rank] = status.outcome
        for record in status.logs:
            if rank == 0:
                self._log(record, "")
            elif record[1] != logging.INFO:
                self._deferred_logs.append((rank, record))

    def flush_logs(self) -> None:
        """Log the other ranks' warnings, except those that have been logged already."""
        for rank, record in self._deferred_logs:
            if record not in self._logged:
                self._log(record, f"rank {rank}: ")
        self._deferred_logs.clear()

    def first_cause(self) -> tuple[int, WorkerFailure]:
        """The first failure that is not merely a lost connection to a peer, or else the first of all."""
        return min(self.failures.items(), key=lambda item: item[1].peer_lost)

    def cause_is_known(self) -> bool:
        idle = self.clock - self.last_progress
        return bool(self.failures) and (not self.first_cause()[1].peer_lost or idle > _GRACE_S)

    def _log(self, record: tuple[str, int, str], prefix: str) -> None:
        name, level, message = record
        self._logged.add(record)
        logging.getLogger(name).log(level, "%s%s", prefix, message)


def cause_of(error: RayError) -> str:
    """Explain in plain words why Ray lost an actor."""
    text = " ".join(str(error).split())
    if isinstance(error, OutOfMemoryError) or "running low on memory" in text:
        return "its node ran out of memory, and Ray killed it"
    if re.search(r"node (has died|was terminated|died)", text):
        return "its node was lost"
    if re.search(r"connection error|unavailable", text):
        return "its process ended abruptly (a signal such as SIGKILL, the kernel's out-of-memory killer, or a crash)"
    return text


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
