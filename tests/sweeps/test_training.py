"""Sweeps that train a tiny model."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

import nemo_rl
from nemo_rl.sweeps import loop
from tests.algorithms import rewards
from tests.algorithms.test_supervised import answers, pairs, recipe_for
from tests.sweeps.test_processes import assert_ended, wait_for

LR = "policy.optimizer.kwargs.lr"


@pytest.fixture(autouse=True)
def in_this_process(tmp_path, monkeypatch):
    """A new process would take ten seconds for its imports."""
    monkeypatch.chdir(tmp_path)

    def child(server, output):
        def call(method, *arguments, timeout):
            return getattr(server(), method)(*arguments)

        return SimpleNamespace(call=call, popen=SimpleNamespace(terminate=None), disconnect=int, kill=int)

    monkeypatch.setattr(loop, "ChildProcess", child)


def test_a_points_value_is_that_of_the_same_run_alone_and_failures_have_their_causes(tiny_model):
    recipe, short = recipe_for("sft", tiny_model(), answers()), "sft.max_num_steps=2"
    results = nemo_rl.sweep(
        recipe, f"{LR}=1e-4,1e-2", "data.train.data_path=train.jsonl,absent.jsonl", short, seeds=[1, 2]
    )
    best = results["points"][0]
    assert best["overrides"] == [f"{LR}=1e-2", "data.train.data_path=train.jsonl"] and best["std"] > 0
    alone = nemo_rl.train(recipe, short, *best["overrides"], "sft.seed=2")
    assert best["runs"][1]["value"] == alone.metrics["validation/val_loss"][2]
    assert nemo_rl.RunFolder(best["runs"][1]["folder"]).model
    assert results["failed"] == 4 and "absent.jsonl" in results["points"][-1]["runs"][0]["cause"]


@pytest.mark.parametrize(
    ("algorithm", "metric"),
    [
        ("dpo", "validation-default/accuracy"),
        ("rm", "validation-default/accuracy"),
        ("grpo", "validation/accuracy"),
        ("ppo", "validation/accuracy"),
        ("distillation", "validation/loss"),
        ("xtoken", "validation/loss"),
    ],
)
def test_each_algorithm_is_ranked_by_its_validation(tiny_model, algorithm, metric):
    section, model = algorithm.replace("xtoken", "distillation"), tiny_model()
    rows = {"dpo": pairs, "rm": pairs, "xtoken": answers}.get(algorithm)
    recipe = recipe_for(section, model, rows(22) if rows else [{"prompt": f"q{n}"} for n in range(22)])
    recipe[section] = {"max_num_steps": 1} | ({"num_prompts_per_step": 4} if section not in ("dpo", "rm") else {})
    if not rows:
        recipe[section]["num_generations_per_prompt"] = 2
        recipe["policy"]["generation"] = {"max_new_tokens": 3}
    if algorithm in ("grpo", "ppo"):
        recipe["env"] = {"mine": {"reward_function": f"{rewards.__file__}:letters"}}
        recipe["data"]["default"] = {"env_name": "mine"}
    recipe |= {"distillation": {"teacher": {"model_name": model}}, "xtoken": {"teachers": [{"model_name": model}]}}.get(
        algorithm, {}
    )
    results = nemo_rl.sweep(recipe, seeds=[7])
    assert (results["failed"], results["metric"], results["points"][0]["rank"]) == (0, metric, 1)
    assert nemo_rl.RunFolder(results["points"][0]["runs"][0]["folder"]).config[section]["seed"] == 7


@pytest.mark.nightly
def test_a_sweep_goes_on_after_a_crash_and_two_kills_and_ends_as_if_never_stopped(tiny_model):
    recipe = recipe_for("sft", tiny_model(), answers()) | {"checkpointing": {"enabled": True, "save_period": 5}}
    recipe["sft"] = {"max_num_epochs": 16, "val_period": 0, "val_at_end": True}
    Path("r.yaml").write_text(yaml.safe_dump(recipe))
    command = [sys.executable, "-m", "nemo_rl.cli.main", "sweep", "--config", "r.yaml", f"{LR}=1e-3,2e-3", "--out", "o"]
    environment = os.environ | {"PYTHONPATH": str(Path(nemo_rl.__file__).parents[1])}
    first, second = Path("o/lr-1e-3/seed-42"), Path("o/lr-2e-3/seed-42")

    def saved(run):
        return max((int(path.name[5:]) for path in run.glob("checkpoints/step_*")), default=0)

    with subprocess.Popen(command, env=environment) as sweep:
        wait_for(lambda: saved(first), sweep)
        next(own for own in psutil.Process(sweep.pid).children() if "python" in own.name()).kill()
        wait_for(lambda: saved(second), sweep)
        descendants = psutil.Process(sweep.pid).children(recursive=True)
        sweep.kill()
    assert_ended(descendants)
    assert "died of signal 9" in (first / "status.json").read_text()

    killed_at = saved(second)
    with subprocess.Popen(command, env=environment) as sweep:
        wait_for(lambda: saved(second) > killed_at, sweep)
        sweep.send_signal(signal.SIGINT)
    output = (second / "output.log").read_text()
    assert (
        sweep.returncode == 130 and f"step_{killed_at}" in output and f"Stopped after step {saved(second)} " in output
    )

    before = (first / "exp_001/metrics.jsonl").stat().st_mtime_ns
    results = nemo_rl.sweep("r.yaml", f"{LR}=1e-3,2e-3", out="o")
    assert (first / "exp_001/metrics.jsonl").stat().st_mtime_ns == before
    for point in results["points"]:
        straight = nemo_rl.train("r.yaml", *point["overrides"], "checkpointing.enabled=false")
        assert nemo_rl.RunFolder(point["runs"][0]["folder"]).metrics["train/loss"] == straight.metrics["train/loss"]
        assert point["mean"] == straight.metrics["validation/val_loss"][80]
