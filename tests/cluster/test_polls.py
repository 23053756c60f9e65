"""A poll of a worker waits while there is no news, so that hundreds of workers do not keep the driver busy."""

import queue
import threading
from types import SimpleNamespace

import pytest

from nemo_rl.cluster.actors import actor, serialization


@pytest.mark.parametrize(("news_after", "expected"), [(None, 8), (3, 3)])
def test_a_poll_waits_for_its_patience_unless_there_is_a_report(monkeypatch, news_after, expected):
    waits = []

    def get(timeout):
        waits.append(timeout)
        if len(waits) == news_after:
            worker._reports.put(serialization.pack("ready"))
        raise queue.Empty

    queues = {"_outcomes": SimpleNamespace(get=get), "_reports": queue.SimpleQueue(), "_logs": queue.SimpleQueue()}
    worker = SimpleNamespace(**queues, _thread=threading.current_thread())
    monkeypatch.setattr(actor, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    status, _ = actor.WorkerActor._status(worker, 4.0)
    assert len(waits) == expected and status.outcome is None
    assert list(map(serialization.unpack, status.reports)) == ["ready"] * bool(news_after)
