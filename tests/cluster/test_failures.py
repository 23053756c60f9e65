"""A worker that raises, dies or hangs. Each case starts a new cluster in this process, as a restart does."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from nemo_rl.cluster.actors.session import connected
from nemo_rl.cluster.interface import Lost, WorkerError
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError
from tests.cluster.probes import Probe, living

nightly = pytest.mark.nightly


@pytest.fixture(scope="module", autouse=True)
def one_ray():
    with connected(None):
        yield


@contextmanager
def probes(workers=2, **settings):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=workers, **settings)) as cluster:
        probe = cluster.training.create(Probe)
        processes = [psutil.Process(pid) for pid in probe.call("pid")]
        yield cluster.training, probe
    assert not living(processes)
    with pytest.raises(RunError, match="shut down"):
        probe.call("total")


def test_an_exception_is_reported_without_waiting_for_the_ranks_in_a_collective():
    with probes() as (_, probe), pytest.raises(WorkerError, match=r"(?s)rank 1 .*KeyError: 'lost'.*in misbehave"):
        probe.call("misbehave", 1, KeyError("lost"))


@nightly
def test_a_group_with_ranks_left_in_a_collective_takes_no_further_call():
    with probes() as (_, probe):
        with pytest.raises(WorkerError, match="SystemExit"):
            probe.call("misbehave", 1, SystemExit(1))
        with pytest.raises(WorkerError, match=r"rank 1 .* left the others in a collective"):
            probe.call("total")


@pytest.mark.parametrize(
    ("guilty", "how", "cause"),
    [
        (1, signal.SIGKILL, "SIGKILL"),
        pytest.param(0, "exit", "ended abruptly", marks=nightly),
        pytest.param(1, signal.SIGSEGV, "Segmentation fault", marks=nightly),
    ],
)
def test_a_dead_worker_is_named_rather_than_the_peer_that_lost_it(guilty, how, cause):
    with probes() as (_, probe):
        for _ in range(2):
            with pytest.raises(WorkerError, match=rf"(?s)^training rank {guilty} \(pid \d+ on node .* died .*{cause}"):
                probe.call("misbehave", guilty, how)


def test_a_killed_worker_is_replaced_while_the_other_keeps_its_object():
    with probes() as (_, probe):
        before = probe.call("pid")
        os.kill(before[0], signal.SIGKILL)
        lost, pid = probe.scatter_to_survivors("pid", [(), ()], together=1)
        assert isinstance(lost, Lost) and f"rank 0 (pid {before[0]} " in lost.cause and pid == before[1]
        with pytest.raises(WorkerError, match="rank 0"):
            probe.call("total")
        probe.replace_lost()
        assert [old == new for old, new in zip(before, probe.call("pid"), strict=True)] == [False, True]
        assert (probe.call("total"), probe.call("count_alive")) == ([3, 3], [1, 1])


def test_slow_loading_and_ticking_work_are_no_hang_but_a_sleeping_rank_is():
    with probes(hang_timeout_s=3) as (group, probe):
        group.create(lambda rank: time.sleep(4))
        assert probe.call("work", 4) == [3, 3]
        with pytest.raises(WorkerError, match=r"(?s)^training rank 1 .* hangs.*hang_timeout_s.*in sleep_for_ever"):
            probe.call("misbehave", 1, "sleep")


@pytest.mark.parametrize(
    ("workers", "how", "verdict"),
    [
        (2, signal.SIGSTOP, "has stopped answering"),
        pytest.param(2, "return", "returned without joining", marks=nightly),
        pytest.param(4, "sleep", "hangs", marks=nightly),
    ],
)
def test_a_stalled_worker_is_named_alone(workers, how, verdict):
    with probes(workers, hang_timeout_s=3) as (_, probe):
        with pytest.raises(WorkerError, match=rf"^training rank 1 .* {verdict}") as caught:
            probe.call("misbehave", 1, how)
        assert "The same holds" not in str(caught.value)


@nightly
def test_a_worker_killed_for_memory_is_reported_as_such():
    code = (
        "from nemo_rl.cluster.start import ClusterConfig, start_cluster\n"
        "with start_cluster(ClusterConfig(device='cpu', gpus_per_node=2)) as cluster:\n"
        "    cluster.training.create(lambda rank: __import__('time').sleep(60))"
    )
    always_full = os.environ | {"RAY_memory_usage_threshold": "0.0001", "RAY_min_memory_free_bytes": "-1"}
    run = subprocess.run([sys.executable, "-c", code], env=always_full, capture_output=True, text=True, timeout=300)
    assert re.search(r"WorkerError: training rank \d .*ran out of memory", run.stderr)


@nightly
def test_loading_has_a_deadline_of_its_own():
    with probes(load_timeout_s=40) as (group, _), pytest.raises(WorkerError, match="load_timeout_s"):
        group.create(lambda rank: time.sleep(1e6))
