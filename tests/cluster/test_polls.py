"""A poll of a worker waits while there is no news, so that hundreds of workers do not keep the driver busy."""

import queue
import threading
from types import SimpleNamespace

import pytest

from nemo_rl.cluster import progress
from nemo_rl.cluster.actors import actor, serialization, supervisor


@pytest.mark.parametrize(("news_after", "expected"), [(None, 8), (3, 3)])
def test_a_poll_waits_for_its_patience_unless_there_is_a_report(monkeypatch, news_after, expected):
    waits = []

    def get(timeout):
        waits.append(timeout)
        if len(waits) == news_after:
            worker._reports.put(serialization.pack("ready"))
        raise queue.Empty

    queues = {"_outcomes": SimpleNamespace(get=get), "_reports": queue.SimpleQueue(), "_logs": queue.SimpleQueue()}
    worker = SimpleNamespace(**queues, _thread=threading.current_thread(), _earlier_ticks=0)
    monkeypatch.setattr(actor, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    status, _ = actor.WorkerActor._status(worker, 4.0)
    assert len(waits) == expected and status.outcome is None
    assert list(map(serialization.unpack, status.reports)) == ["ready"] * bool(news_after)


@pytest.mark.parametrize(("ticks", "last_progress"), [(0, 0), (1, 5)])
def test_progress_before_a_jobs_first_answer_counts_and_an_earlier_jobs_does_not(ticks, last_progress):
    progress.tick()
    worker = object.__new__(actor.WorkerActor)
    worker._jobs = SimpleNamespace(put=lambda _: [progress.tick() for _ in range(ticks)])
    worker._outcomes, worker._reports, worker._logs = (queue.SimpleQueue() for _ in range(3))
    worker._thread = threading.current_thread()
    job = supervisor._Job("a call", "a key", 50)
    job.clock = 5
    job.record(0, worker.submit("call", None, None, 0)[0])
    assert job.last_progress == last_progress
