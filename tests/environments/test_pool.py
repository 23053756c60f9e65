import contextlib
import functools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nemo_rl import plugins
from nemo_rl.environments.pool import ScorerPool, ScoringFailure
from nemo_rl.errors import UserError

SCORER = "import os, signal, subprocess, sys, time\n{start}\ndef run(code):\n    return eval(code)\n"


@pytest.fixture
def pool(python_file):
    """A pool whose items are Python expressions."""
    with contextlib.ExitStack() as stack:

        def make(size=1, timeout=60, startup_timeout=60, start=""):
            setup = functools.partial(plugins.load, f"{python_file(SCORER.format(start=start))}:run", "key")
            return stack.enter_context(
                contextlib.closing(ScorerPool("env.mine", setup, size, timeout, startup_timeout))
            )

        yield make


def all_end(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(running, processes))


def test_results_keep_the_order_of_the_items(pool):
    assert pool(size=2).map([f"time.sleep({(9 - n) / 200}) or {n}" for n in range(10)]) == list(range(10))


def test_the_time_out_leaves_out_queueing_and_start_up(pool):
    assert pool(timeout=1, start="time.sleep(1.2)").map(["time.sleep(0.015) or 1"] * 100) == [1] * 100


def test_a_time_out_or_a_crash_loses_one_item_only(pool):
    results = pool(timeout=1).map(["time.sleep(600)", "1", "os._exit(3)", "2", "os.kill(os.getpid(), 9)", "3"])
    assert results == [
        ScoringFailure("took over 1 s"),
        1,
        ScoringFailure("exited with status 3"),
        2,
        ScoringFailure("died of signal 9"),
        3,
    ]


def test_a_process_that_died_while_idle_loses_nothing(pool):
    scorers = pool()
    process = psutil.Process(*scorers.map(["os.getpid()"]))
    process.kill()
    assert all_end([process])
    assert scorers.map(["1"]) == [1]


def test_a_start_that_hangs_is_an_error(pool):
    with pytest.raises(UserError, match=r"took over 0\.5 s while it was starting.*env\.mine\.startup_timeout_seconds"):
        pool(startup_timeout=0.5, start="time.sleep(600)").start()


def test_there_are_no_more_processes_than_cores(pool):
    assert pool(size=10_000).size == len(psutil.Process().cpu_affinity())


def test_processes_outlive_the_thread_that_started_them(pool):
    with ThreadPoolExecutor(1) as thread:
        scorers = thread.submit(pool).result()
        before = thread.submit(scorers.map, ["os.getpid()"]).result()
    assert scorers.map(["os.getpid()"]) == before


def test_closing_ends_a_busy_scorer_and_its_children(pool, tmp_path):
    scorers = pool(timeout=600)
    pids = scorers.map(["os.getpid()", "subprocess.Popen(['sleep', '600']).pid"])
    processes = [psutil.Process(pid) for pid in pids]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(scorers.map, [f"os.mkdir({str(tmp_path / 'busy')!r}) or time.sleep(600)"] * 5)
        while not (tmp_path / "busy").exists():
            time.sleep(0.01)
        scorers.close()
    assert all_end(processes)


def test_a_scorer_that_holds_the_gil_dies_with_a_killed_driver(python_file):
    scorer = python_file(SCORER.format(start=""))
    script = f"""
        import functools
        from nemo_rl import plugins
        from nemo_rl.environments.pool import ScorerPool
        setup = functools.partial(plugins.load, "{scorer}:run", "key")
        ScorerPool("env.mine", setup, 1, 600, 600).map(["print('busy') or sum(range(10**10))"])
    """
    with subprocess.Popen([sys.executable, python_file(script, "driver.py")], stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"busy\n"
            children = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    assert len(children) == 2
    assert all_end(children)


def test_a_maths_scorer_imports_neither_torch_nor_the_drivers_script(pool):
    scorers = pool(start="from nemo_rl.environments import maths, registry; maths.load_verifier()")
    assert scorers.map([f"{name!r} in sys.modules" for name in ("math_verify", "torch", "pytest")]) == [
        True,
        False,
        False,
    ]
