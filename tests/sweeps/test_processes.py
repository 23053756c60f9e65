"""A sweep's real processes and signals, around a stand-in for training that needs no PyTorch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import nemo_rl

WORKER = """
import os, pathlib, signal, subprocess, time

class Worker:
    def check(self, *_):
        pass

    def train(self, algorithm, config, overrides):
        keys = dict(override.split("=") for override in overrides)
        folder, model = pathlib.Path(keys["logger.log_dir"].strip("'")), keys["policy.model_name"]
        print("trained")
        if pathlib.Path("first").exists() and model == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if pathlib.Path("first").exists() and model == "hangs":
            subprocess.Popen(["sleep", "600"])
            signal.signal(signal.SIGTERM, lambda *_: (folder / "saved").touch())
            pathlib.Path("waiting").touch()
            while not (folder / "saved").exists():
                time.sleep(0.02)
            return "it was stopped"
        (folder / "exp_001").mkdir()
        (folder / "exp_001/metrics.jsonl").write_text('{"step": 1, "train/loss": 1}')
"""
SWEEP = """
import sys, worker
from nemo_rl.cli.main import main
from nemo_rl.sweeps import loop
loop.SweepWorker = worker.Worker
sys.exit(main())
"""


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail("the sweep ended, or never got there")
        time.sleep(0.02)


def assert_ended(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert processes and not any(map(alive, processes))


@pytest.mark.parametrize(
    ("number", "saving", "status"),
    [(signal.SIGKILL, True, -9), (signal.SIGINT, True, 130), (signal.SIGTERM, False, 143)],
)
def test_a_killed_sweep_leaves_no_process_and_goes_on_where_it_stopped(tmp_path, monkeypatch, number, saving, status):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(nemo_rl.__file__).parents[1]), str(tmp_path)]))
    Path("worker.py").write_text(WORKER)
    Path("r.yaml").write_text(json.dumps({"sft": {}, "checkpointing": {"enabled": saving}}))
    models = ["crashes", "ends", "hangs", "waits"]
    command = [sys.executable, "-c", SWEEP, "sweep", "--config", "r.yaml", f"policy.model_name={','.join(models)}"]
    folders = [Path(f"logs/sweep-r/model_name-{model}/seed-42") for model in models]

    Path("first").touch()
    with subprocess.Popen(command) as sweep:
        wait_for(Path("waiting").exists, sweep)
        descendants = psutil.Process(sweep.pid).children(recursive=True)
        sweep.send_signal(number)
    assert_ended(descendants)
    assert (sweep.returncode, (folders[2] / "saved").exists()) == (status, number == signal.SIGINT)
    stored = [json.loads((folder / "status.json").read_text()) for folder in folders[:3]]
    assert [own["status"] for own in stored] == ["failed", "finished", "unfinished"]
    assert "died of signal 9" in stored[0]["cause"] and not folders[3].exists()
    assert Path("logs/sweep-r/report.html").exists() == (number != signal.SIGKILL)

    Path("first").unlink()
    assert subprocess.run(command).returncode == 0
    assert [(folder / "output.log").read_text().count("trained") for folder in folders] == [2, 1, 2, 1]
