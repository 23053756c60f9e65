"""The same command again gives the run that would have been."""

import json
import pickle
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny
from tests.checkpoints.runs import EPOCH, TinyRun, differences

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
AT_ONCE = "checkpointing.checkpoint_must_save_by='00:00:00:00'"
# Like some published optimizers, it counts its steps in the group, and keeps state for only some parameters.
COUNTING = """
import torch

class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    update = p.grad
                    if p.ndim == 2:
                        update = self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad)
                    p.sub_(update, alpha=group["lr"] / group["count"])
"""


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("grpo", []),
        ("dpo", []),
        ("dpo", [LORA]),
        ("rm", [LORA]),
        ("sft", ["policy.precision=bfloat16"]),
        ("sft", ["policy.optimizer.name=torch.optim.SGD"]),
        ("sft", ["policy.optimizer.name=counting.py:Counting"]),
    ],
    ids=str,
)
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(new_run, algorithm, overrides):
    whole, broken = (new_run(algorithm, name, steps=4) for name in ("whole", "broken"))
    for run in (whole, broken):
        (run.folder / "counting.py").write_text(COUNTING)
    assert whole(*overrides) == 0
    assert broken(*overrides, steps=2) == 0 and broken(*overrides) == 0
    assert differences(broken.outcome(), whole.outcome()) == []
    # A reference that had moved to the resumed weights would give a KL of 0, and DPO its first loss again.
    first, resumed = broken.metrics()[1], broken.metrics()[3]
    if algorithm == "grpo":
        assert resumed["train/kl_penalty"] > 1e-4
    assert abs(resumed["train/loss"] - first["train/loss"]) > 1e-4


def test_a_resume_at_every_step_and_so_at_each_epochs_end_skips_and_repeats_none(run, unbroken, capsys):
    for step in range(1, 2 * EPOCH + 1):
        assert run(AT_ONCE) == 0
        assert run.saved()[-1] == step
        stopped = f"Stopped after step {step} (checkpoint_must_save_by)" in capsys.readouterr().out
        assert stopped == (step < 2 * EPOCH) != (run.log / "model").exists()
    assert json.loads((run.checkpoints / "step_6/training_info.json").read_text())["data"]["epoch"] == 1
    assert sum(line.get("train/rows_dropped", 0) + line.get("train/rows_cut", 0) for line in run.metrics())
    assert differences(run.outcome(), unbroken) == []


def test_steps_after_the_checkpoint_are_logged_once_and_a_torn_line_does_no_harm(run, unbroken):
    assert run(steps=5) == 0
    (run.checkpoints / "step_5").rename(run.checkpoints / "tmp_step_5")
    with (run.log / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff}\n{"step": 6, "train/lo')
    assert run() == 0
    assert differences(run.outcome(), unbroken) == []
    assert [json.loads(line)["step"] for line in (run.log / "superseded_metrics.jsonl").read_text().splitlines()] == [5]
    assert [path.name for path in run.logs.iterdir()] == ["exp_001"] and not any(run.checkpoints.glob("tmp_*"))
    events = EventAccumulator(str(run.log / "tensorboard"), purge_orphaned_data=True)
    events.Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("limit", [[], ["sft.max_num_steps=-1", "sft.max_num_epochs=2"]], ids=["steps", "epochs"])
def test_a_finished_run_takes_no_further_step_and_keeps_its_record(run, unbroken, capsys, limit):
    assert run(*limit) == 0
    record = (run.log / "config.yaml").read_text()
    assert run(*limit, "logger.num_val_samples_to_print=1") == 0 and "has finished" in capsys.readouterr().out
    assert run(*limit, "policy.optimizer.kwargs.lr=0.5") == 2
    assert "nothing would be trained with policy.optimizer.kwargs.lr=0.5 (it was 0.001)" in capsys.readouterr().err
    assert (run.log / "config.yaml").read_text() == record
    assert differences(run.outcome(), unbroken) == []


def test_a_run_from_a_copied_checkpoint_leaves_the_originals_log_alone(run, unbroken):
    assert run() == 0
    original = run.log
    shutil.copytree(run.checkpoints / "step_4", run.folder / "fork/step_4")
    for steps in (5, 6):
        assert run("checkpointing.checkpoint_dir=fork", "policy.optimizer.kwargs.lr=0.1", steps=steps) == 0
    assert run.metrics(original) == unbroken["metrics"]
    assert run.log.name == "exp_002" and len(run.metrics()) == 7
    assert run.metrics()[:5] == unbroken["metrics"][:5]
    assert run.metrics()[5]["train/lr"] == pytest.approx(100 * unbroken["metrics"][5]["train/lr"])


def test_a_changed_recipe_is_reported_key_by_key(run, capsys):
    assert run(steps=2) == 0
    capsys.readouterr()
    assert run("policy.optimizer.kwargs.lr=0.01", "policy.optimizer.kwargs.eps=0.5", steps=3) == 0
    assert [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines() if "Changed" in line] == [
        "Changed since the checkpoint: policy.optimizer.kwargs.lr, from 0.001 to 0.01",
        "Changed since the checkpoint: policy.optimizer.kwargs.eps, from null to 0.5",
        "Changed since the checkpoint: sft.max_num_steps, from 2 to 3",
    ]


def test_a_recipe_that_cannot_go_on_is_refused_and_changes_nothing(run, unbroken, tiny_model, capsys):
    assert run(steps=2) == 0
    record = (run.log / "config.yaml").read_text()
    for override, named in {
        f"policy.model_name={tiny_model('llama')}": "has other weights",
        f"policy.model_name={tiny_model('qwen3', seed=1)}": "has other weights",
        LORA: "policy.dtensor_cfg.lora_cfg.enabled=true",
        "policy.optimizer.name=torch.optim.SGD": "policy.optimizer.name",
        "policy.hf_config_overrides.rms_norm_eps=0.1": "policy.hf_config_overrides.rms_norm_eps",
        "policy.optimizer.kwargs.amsgrad=true": "max_exp_avg_sq",
    }.items():
        assert run(override) == 2
        assert named in capsys.readouterr().err and (run.log / "config.yaml").read_text() == record
    assert TinyRun(run.folder, "dpo", tiny_model("qwen3"))() == 2
    assert "is from a `sft` run" in capsys.readouterr().err
    assert TinyRun(run.folder, "sft", tiny_model("qwen3"))() == 0
    assert differences(run.outcome(), unbroken) == []


def test_a_model_is_known_by_its_weights_and_not_its_name(run, unbroken, tiny_model, capsys):
    assert run(steps=2) == 0
    moved = shutil.copytree(tiny_model("qwen3"), run.folder / "moved")
    assert run("policy.model_name=moved") == 0
    assert "Changed since the checkpoint: policy.model_name" in capsys.readouterr().out
    assert differences(run.outcome(), unbroken) == []
    tiny.save(moved, "qwen3", seed=1)
    assert run("policy.model_name=moved") == 2
    assert "has other weights" in capsys.readouterr().err


def test_nothing_is_unpickled(run, monkeypatch):
    from nemo_rl.cli.main import main

    assert run(steps=2) == 0
    files = [path for path in (run.checkpoints / "step_2").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".yaml", ".jinja", ".safetensors"}
    (run.checkpoints / "step_2/policy/weights/.metadata").write_bytes(pickle.dumps("what torch's own reader loads"))
    calls = []
    for owner, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: calls.append(name))
    assert main(["export", str(run.checkpoints / "step_2"), str(run.folder / "exported")]) == 0
    assert run(steps=3) == 0
    assert calls == []
