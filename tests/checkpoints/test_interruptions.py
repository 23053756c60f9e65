"""Signals and dead workers, in real processes."""

import functools
import os
import pty
import signal
import subprocess

import psutil
import pytest

from nemo_rl.cluster.interface import WorkerError
from nemo_rl.run import stopping
from nemo_rl.training.trainer import MeshTrainer
from tests.checkpoints.runs import differences
from tools import kill_and_resume

nightly = pytest.mark.nightly
ENDLESS = 100_000


@pytest.mark.parametrize(("algorithm", "workers", "kills"), [("grpo", 1, 2), pytest.param("sft", 2, 1, marks=nightly)])
def test_a_killed_run_ends_as_the_unbroken_one_does(tmp_path, tiny_model, algorithm, workers, kills):
    assert kill_and_resume.trial(tmp_path, tiny_model("qwen3"), algorithm, workers, kills, seed=1).problems == []


@nightly
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 1), (signal.SIGINT, 2), (signal.SIGTERM, 2)])
def test_a_signal_to_the_process_group_saves_and_exits(new_run, capsys, number, workers):
    run = new_run("grpo", steps=ENDLESS, workers=workers)
    with run.start(f"checkpointing.save_period={ENDLESS}") as process:
        process.until(lambda: kill_and_resume.steps_shown(process))
        assert any("environments.pool" in " ".join(child.cmdline()) for child in process.family())
        assert run("cluster.gpus_per_node=1") == 2 and "in use by another run" in capsys.readouterr().err
        process.signal(number)
        assert process.finish() == 0, process.output
    last = run.metrics()[-1]
    assert run.saved() == [last["step"]] and last["train/reward_failures"] == 0
    assert f"Stopped after step {last['step']} ({number.name})" in process.output and "Traceback" not in process.output


@nightly
def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(new_run):
    run = new_run("grpo", steps=ENDLESS)
    with run.start(f"checkpointing.save_period={ENDLESS}", stdout=subprocess.PIPE) as process:
        pipe = process.popen.stdout
        assert any(line.startswith(b"step") for line in pipe)
        assert process.family()
        process.signal(signal.SIGSTOP)  # so that both happen at one moment
        pipe.close()
        process.signal(signal.SIGINT)
        process.signal(signal.SIGCONT)
        assert process.finish() == 0
    assert run.saved() == [run.metrics()[-1]["step"]] and run.metrics()[-1]["train/reward_failures"] == 0


@nightly
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_workers_start_exits_cleanly(new_run, number):
    run = new_run("grpo", workers=2)
    with run.start() as process:
        process.until(lambda: ray_workers(process))
        process.signal(number)
        assert process.finish() == 0, process.output
    assert "nothing to save" in process.output and "Traceback" not in process.output and run.saved() == []


def before(monkeypatch, method, actions):
    """Do `actions[n]` before the trainer's n-th call of a method."""
    original, calls = getattr(MeshTrainer, method), iter(range(1, ENDLESS))

    def acting(*args):
        actions.get(next(calls), lambda: None)()
        return original(*args)

    monkeypatch.setattr(MeshTrainer, method, acting)


def die():
    raise WorkerError("training rank 0 died")


@nightly
def test_a_run_whose_terminal_closes_saves_and_exits(new_run):
    run, (ours, theirs) = new_run("grpo", steps=ENDLESS), pty.openpty()
    with run.start(f"checkpointing.save_period={ENDLESS}", stdout=theirs) as process:
        os.close(theirs)
        process.until(lambda: b"ETA" in os.read(ours, 1 << 16))
        process.signal(signal.SIGSTOP)  # so that both happen at one moment
        os.close(ours)
        process.signal(signal.SIGHUP)
        process.signal(signal.SIGCONT)
        assert process.finish() in (0, 1)  # a write that was under way may fail before the signal is handled
    assert run.saved() == [run.metrics()[-1]["step"]]


@nightly
def test_a_second_sigterm_waits_for_neither_a_step_nor_a_tracker(new_run):
    run = new_run("grpo", steps=ENDLESS)
    stuck = "import time\ndef varied(completions):\n    open('stuck', 'w')\n    time.sleep(1000)\n"
    (run.folder / "reward.py").write_text(stuck)
    with run.start("grpo.val_at_start=false") as process:
        process.until((run.folder / "stuck").exists)
        process.family()
        process.signal(signal.SIGTERM)
        process.until(lambda: "Saving after this step" in process.output)
        with pytest.raises(subprocess.TimeoutExpired):
            process.popen.wait(1)
        process.signal(signal.SIGTERM)
        assert process.finish(seconds=50) == 143 and run.saved() == []


def test_a_hangup_that_is_ignored_as_under_nohup_stays_so():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with (stop := stopping.EarlyStop(100)).listening():
            signal.raise_signal(signal.SIGHUP)
        assert stop.signal is None
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_at_once_before_the_first_step_and_later_after_a_save(
    run, unbroken, monkeypatch, capsys, request, number
):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    monkeypatch.setattr(stopping, "_discard_output", lambda descriptor: None)  # it may be pytest's own terminal
    handler = signal.getsignal(number)
    before(monkeypatch, "evaluate", {1: lambda: signal.raise_signal(number)})
    before(monkeypatch, "train", {3: lambda: [signal.raise_signal(number) for _ in range(2)]})
    assert run() == 0 and run.saved() == []
    assert f"Stopped before training ({number.name})" in capsys.readouterr().out
    assert run() == 0 and run.saved() == [2, 3]
    assert run() == 0
    assert differences(run.outcome(), unbroken) == [] and signal.getsignal(number) is handler


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_second_signal_quits_without_saving(run, monkeypatch, number, status):
    def interrupt_twice():
        signal.raise_signal(number)
        later = stopping.time.monotonic() + 1
        with monkeypatch.context() as patch:
            patch.setattr(stopping.time, "monotonic", lambda: later)
            signal.raise_signal(number)

    monkeypatch.setattr(stopping, "CLEAN_UP_S", 600)  # or a slow machine would lose the process of the tests
    before(monkeypatch, "train", {4: interrupt_twice})
    assert run() == status and run.saved() == [2]


def test_the_time_limit_leaves_room_for_a_step_and_a_save(monkeypatch):
    start = psutil.Process().create_time()
    clock = iter(start + seconds for seconds in (30, 50, 55, 69, 71))
    stop = stopping.EarlyStop(100)
    monkeypatch.setattr(stopping, "time", type("Clock", (), {"time": clock.__next__}))
    with stop.training():
        assert [stop.reason(save_seconds=10) for _ in range(4)] == [None, None, None, "checkpoint_must_save_by"]


@pytest.mark.parametrize(("allowed", "status"), [(0, 1), (1, 1), (2, 0)])
def test_restarts_go_as_far_as_allowed(run, unbroken, monkeypatch, capsys, allowed, status):
    before(monkeypatch, "train", {4: die, 7: die})
    assert run(*[f"checkpointing.max_restarts={allowed}"] * bool(allowed)) == status
    assert capsys.readouterr().out.count("Restarting from the last checkpoint") == allowed
    monkeypatch.undo()
    assert run() == 0
    assert differences(run.outcome(), unbroken) == []


def test_a_worker_that_dies_after_a_signal_is_not_restarted(run, monkeypatch):
    before(monkeypatch, "train", {3: lambda: (signal.raise_signal(signal.SIGTERM), die())})
    assert run("checkpointing.max_restarts=3") == 1 and run.saved() == [2]


def ray_workers(process):
    found = []
    for child in process.family():
        try:
            found += [child] * " ".join(child.cmdline()).startswith("ray::Worker")
        except psutil.Error:
            continue
    return found


@nightly
def test_a_killed_worker_restarts_the_run_which_ends_as_the_unbroken_one_does(new_run):
    whole, broken = (new_run("grpo", name, steps=16, workers=2) for name in ("whole", "broken"))
    with whole.start() as control, broken.start("checkpointing.max_restarts=1") as process:
        process.until(lambda: 5 in kill_and_resume.steps_shown(process))
        os.kill(ray_workers(process)[-1].pid, signal.SIGKILL)
        assert process.finish() == 0 == control.finish(), process.output
    assert "died during" in process.output and "Restarting from the last checkpoint (1 of 1)" in process.output
    assert differences(broken.outcome(), whole.outcome()) == []
