"""Secrets reach the reward, and no file, tracker or message of a run. Each of them contains MARK."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import nemo_rl
from nemo_rl import redaction
from nemo_rl.checkpoints.format import MANIFEST, write_manifest
from nemo_rl.cli.main import main
from tests.checkpoints.runs import REWARD
from tests.run.test_trackers import offline  # noqa: F401

JUDGE = f"""
import os
{REWARD}
def judge(completion_ids, judge, password, url):
    assert all(own.count("MARK") == 1 for own in (judge, password, url))
    if os.path.exists("down"):
        raise ConnectionError(f"{{url}} refuses {{judge!r}} and {{password}}")
    return varied(completion_ids)
"""
PASSWORD = "env.varied.reward_functions.0.kwargs.password=MARK-in-an-override"


@pytest.fixture
def run(new_run, tmp_path, monkeypatch):
    """Reads its recipe and its reward from `given`, and writes everything into the current folder."""
    run = new_run("grpo", "given", steps=1)
    (run.folder / "reward.py").write_text(JUDGE)
    recipe = yaml.safe_load((run.folder / "recipe.yaml").read_text())
    kwargs = {"judge": "${oc.env:JUDGE}", "url": "https://me:MARK-in-the-recipe@judge.invalid/v1"}
    part = {"name": "judge", "reward_function": "given/reward.py:judge", "kwargs": kwargs}
    recipe["env"]["varied"] = {"reward_functions": [part]}
    recipe["data"] = {"train": {"data_path": "given/train.jsonl", "env_name": "varied"}}
    recipe["grpo"] |= {"val_period": 0, "val_at_start": False, "val_at_end": False}
    recipe["policy"]["generation"]["vllm_cfg"] = {"env_vars": {"HF_TOKEN": "MARK-for-an-engine"}}
    (run.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE", "MARK-in-a-variable")

    def run(*overrides, command="grpo"):
        monkeypatch.setattr(redaction, "_known", {})  # as in a new process
        monkeypatch.setattr(sys, "argv", ["nemo-rl", command, "--config", "given/recipe.yaml", PASSWORD, *overrides])
        return main()

    return run


def leaks():
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "given"]
    return [str(path) for path in files if b"MARK-" in path.read_bytes()]


def test_a_run_its_resume_its_export_and_its_report_show_none(run, monkeypatch, capfd):
    keys = ["logger.wandb_enabled=true", "logger.mlflow_enabled=true", "logger.mlflow.tracking_uri=sqlite:///runs.db"]
    keys += ["grpo.max_num_steps=9", "loss_fn.reference_policy_kl_penalty=0"]
    assert run(*keys, command="check") == 0 and run(*keys, "grpo.max_num_steps=2") == 0
    assert list(Path().glob("logs/*/wandb/*/*.wandb"))
    monkeypatch.setenv("JUDGE", "MARK-renewed")
    Path("down").touch()
    assert run(*keys, "env.varied.reward_functions.0.weight=2") == 2
    assert main(["export", "checkpoints/step_2", "exported"]) == 0 and main(["report", "logs"]) == 0
    sys.modules["wandb"].teardown()
    output = "".join(capfd.readouterr())
    assert "https://me:<hidden-secret>@judge.invalid/v1 refuses '${oc.env:JUDGE}' and <hidden-secret>" in output
    assert "env.varied.reward_functions.0.weight, from 1.0 to 2.0" in output and "kwargs.judge" not in output
    assert "MARK" not in output and leaks() == [] and b"oc.env:JUDGE" in Path("runs.db").read_bytes()


def test_a_checkpoint_with_secrets_in_it_resumes_and_exports_without_passing_them_on(run, capfd):
    assert run() == 0
    for file in [Path("logs/exp_001/config.yaml"), *Path("checkpoints/step_1").glob("*.*")]:
        file.write_text(
            file.read_text().replace("${oc.env:JUDGE}", "MARK-old-1").replace(redaction.HIDDEN, "MARK-old-2")
        )
    Path("checkpoints/step_1", MANIFEST).unlink()
    write_manifest(Path("checkpoints/step_1"), {})
    assert "checkpoints/step_1/training_info.json" in leaks()
    assert main(["export", "checkpoints/step_1", "exported"]) == 0
    assert run("grpo.max_num_steps=2", "checkpointing.keep_top_k=1") == 0
    assert "MARK" not in "".join(capfd.readouterr()) and leaks() == []


def test_an_evaluation_stores_none(run, tiny_model):
    recipe = yaml.safe_load(Path("given/recipe.yaml").read_text())
    generation = {"model_name": str(tiny_model("qwen3")), "max_new_tokens": 2}
    own = {"eval": {"save_path": "scores"}, "generation": generation, "data": recipe["data"]["train"]}
    Path("given/eval.yaml").write_text(yaml.safe_dump(own | {"env": recipe["env"], "cluster": recipe["cluster"]}))
    nemo_rl.evaluate("given/eval.yaml", PASSWORD)
    stored = json.loads(Path("scores/results.json").read_text())["recipe"]["env"]["varied"]["reward_functions"]
    assert stored[0]["kwargs"]["judge"] == "${oc.env:JUDGE}" and leaks() == []


@pytest.mark.nightly
def test_an_asynchronous_runs_stored_rollouts_have_none(run):
    keys = [
        "grpo.async_grpo.enabled=true",
        "loss_fn.use_importance_sampling_correction=true",
        "cluster.gpus_per_node=2",
    ]
    keys += ["policy.generation.colocated={enabled:false,resources:{gpus_per_node:1}}", "checkpointing.save_period=1"]
    assert run(*keys, "grpo.max_num_steps=2") == 0
    assert "oc.env:JUDGE" in Path("checkpoints/step_1/rollouts/step_2.json").read_text() and leaks() == []


@pytest.mark.nightly
def test_a_rehearsal_stores_none(run, capfd):
    assert run("--rehearse", "logger.mlflow.tracking_uri=http://me:MARK-for-mlflow@mlflow.invalid") == 0
    assert "MARK" not in "".join(capfd.readouterr()) and leaks() == []
