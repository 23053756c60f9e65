"""Runs one job at a time on a group's actors, and turns whatever goes wrong into one error that names the rank."""

import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from ray.exceptions import OutOfMemoryError, RayError

from nemo_rl.cluster import stall, wire
from nemo_rl.cluster.host import Seat
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.surroundings import Surroundings
from nemo_rl.cluster.worker import POLL_S, Failure, Report
from nemo_rl.errors import RunError

_GRACE_S = 10.0
"""How long to look for the cause of a lost connection, and for stragglers to leave a collective after a failure."""


class Supervisor:
    def __init__(self, name: str, actors: Sequence[Any]) -> None:
        self.name = name
        self.actors = actors
        self.seats: list[Seat] = []
        self.broken: RunError | None = None
        """Why no further job can run. An exception alone does not break a group, if every rank leaves the job."""
        self._job = _Job("", "", 0)

    def start(self, verb: str, args: Sequence[Any], what: str, limit: tuple[str, float]) -> None:
        """Start a method of `Host`, with a parcel of arguments for each rank. `limit` is a config key and its value."""
        self._watch(until_failure=False)  # an earlier job may have been left on an error or an interrupt
        self._job = _Job(what, *limit)
        surroundings = Surroundings.here()
        self.broken = WorkerError(f"{what} was interrupted when only some {self.name} ranks had begun it")
        for rank, (actor, parcel) in enumerate(zip(self.actors, args, strict=True)):
            self._job.asked[rank] = actor.submit.remote(verb, parcel, surroundings).future()
        self.broken = None

    def finish(self) -> list[Any]:
        """The job's results, in rank order."""
        job = self._job
        self._watch(until_failure=True)
        if job.failures:
            raise self._raised(job)
        return [wire.unpack(job.results.pop(rank)) for rank in range(len(self.actors))]

    def _watch(self, until_failure: bool) -> None:
        job = self._job
        try:
            while job.asked and not self.broken:
                before = time.monotonic()
                futures.wait(job.asked.values(), POLL_S, futures.FIRST_COMPLETED)
                job.clock += min(time.monotonic() - before, 10 * POLL_S)  # time for which we were suspended is no hang
                for rank in [rank for rank, answer in job.asked.items() if answer.done()]:
                    self._hear(job, rank)
                if until_failure and job.cause_is_known():
                    return
                self.broken = self.broken or self._hang(job)
        finally:
            job.flush_logs()
        if self.broken:
            raise type(self.broken)(*self.broken.args)

    def _hear(self, job: "_Job", rank: int) -> None:
        try:
            report: Report = job.asked[rank].result()
        except RayError as error:
            self.broken = self.broken or WorkerError(
                f"{self._who(rank)} died during {job.what}: {_cause(error)}{self._last_words(rank)}"
            )
            return
        job.record(rank, report)
        if report.outcome is None:
            job.asked[rank] = self.actors[rank].poll.remote().future()
        else:
            del job.asked[rank]

    def _raised(self, job: "_Job") -> BaseException:
        rank, failure = job.first_cause()
        error = WorkerError(f"{self._who(rank)} failed during {job.what}: {failure.summary}\n\n{failure.traceback}")
        if failure.ours is None:
            return error
        ours = wire.unpack(failure.ours)
        ours.__cause__ = error
        return ours

    def _hang(self, job: "_Job") -> WorkerError | None:
        if not job.asked:
            return None
        positions = {rank: job.positions.get(rank) for rank in job.asked}
        idle = job.clock - job.moved
        if job.failures and idle > _GRACE_S and not stall.culprits(positions):
            rank, failure = job.first_cause()
            return WorkerError(f"{self._who(rank)} left the others in a collective of {job.what}: {failure.summary}")

        quiet = {rank: job.clock - job.heard.get(rank, 0.0) for rank in job.asked}
        if max(idle, *quiet.values()) <= job.limit:
            return None
        # A stopped process also stops its peers, so it has been silent for about as long as they have been idle.
        if silent := [rank for rank, seconds in quiet.items() if seconds > max(job.limit / 2, 2 * POLL_S)]:
            guilty, verdict = silent, "has stopped answering (it is suspended, swapping or cut off)"
        elif guilty := stall.culprits(positions):
            verdict = "hangs"
        elif guilty := sorted(job.results):
            verdict = "returned without joining the collective in which the others wait"
        else:
            guilty, verdict = sorted(job.asked), "waits in a collective that never completes"
        lines = [f"{self._who(guilty[0])} {verdict}: no progress in {job.what} for {job.limit:g} s ({job.key})."]
        if guilty[1:]:
            lines.append(f"The same holds for {_ranks(guilty[1:])}.")
        by_stack: dict[str, list[int]] = {}
        for rank in sorted(positions, key=lambda rank: (rank not in guilty, rank)):
            if at := positions[rank]:
                by_stack.setdefault(at.stack, []).append(rank)
        lines += [f"Last seen on {_ranks(ranks)}:\n{stack}" for stack, ranks in list(by_stack.items())[:3]]
        return WorkerError("\n".join(lines))

    def _who(self, rank: int) -> str:
        who = f"{self.name} rank {rank}"
        if not self.seats:
            return who
        seat = self.seats[rank]
        return f"{who} (pid {seat.pid} on node {seat.hostname}, {seat.address})"

    def _last_words(self, rank: int) -> str:
        """The end of a dead worker's stderr, where a crash in native code leaves its trace, if it is on this node."""
        if not self.seats or not os.path.isfile(path := self.seats[rank].stderr):
            return ""
        lines = Path(path).read_text(errors="replace").splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith((":", "Extension modules"))]
        crash = next((index for index, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
        shown = lines[-10:] if crash is None else lines[crash : crash + 10]
        return "\nIts last output:\n" + "\n".join(shown) if shown else ""


class _Job:
    """What the driver knows of a job. Times are on `clock`, which starts with the job."""

    def __init__(self, what: str, key: str, limit: float) -> None:
        self.what, self.key, self.limit = what, key, limit
        self.clock = self.moved = 0.0
        self.asked: dict[int, futures.Future[Report]] = {}
        self.heard: dict[int, float] = {}
        self.positions: dict[int, stall.Position | None] = {}
        self.results: dict[int, wire.Parcel] = {}
        self.failures: dict[int, Failure] = {}
        self._ticks: dict[int, int] = {}
        self._said: set[tuple[str, int, str]] = set()
        self._held_back: list[tuple[int, tuple[str, int, str]]] = []

    def record(self, rank: int, report: Report) -> None:
        if report.outcome is not None or report.ticks != self._ticks.get(rank, report.ticks):
            self.moved = self.clock
        self._ticks[rank], self.heard[rank], self.positions[rank] = report.ticks, self.clock, report.position
        if isinstance(report.outcome, Failure):
            self.failures[rank] = report.outcome
        elif report.outcome is not None:
            self.results[rank] = report.outcome
        for record in report.logs:
            if rank == 0:
                self._log(record, "")
            elif record[1] != logging.INFO:
                self._held_back.append((rank, record))

    def flush_logs(self) -> None:
        """Pass on the warnings of other ranks that rank 0 has not made too."""
        for rank, record in self._held_back:
            if record not in self._said:
                self._log(record, f"rank {rank}: ")
        self._held_back.clear()

    def first_cause(self) -> tuple[int, Failure]:
        return min(self.failures.items(), key=lambda item: item[1].peer_lost)

    def cause_is_known(self) -> bool:
        return bool(self.failures) and (not self.first_cause()[1].peer_lost or self.clock - self.moved > _GRACE_S)

    def _log(self, record: tuple[str, int, str], prefix: str) -> None:
        name, level, message = record
        self._said.add(record)
        logging.getLogger(name).log(level, "%s%s", prefix, message)


def _cause(error: RayError) -> str:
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
