"""Checkpoints without the optimizer's state."""

import json

import pytest
import torch

from nemo_rl.cli.main import main
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun, differences, tensors_in
from tests.training import oracle

WITHOUT, AFRESH = "checkpointing.save_optimizer=false", "The optimizer starts afresh"


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def version(folder):
    return json.loads((folder / "manifest.json").read_text())["format_version"]


def test_it_is_a_third_of_the_size_and_exports_starts_a_run_and_resumes(new_run, tmp_path, capsys):
    whole, small = new_run(name="whole"), new_run(name="small")
    assert whole(steps=2) == small(WITHOUT, steps=2) == 0
    full, step = (run.checkpoints / "step_2" for run in (whole, small))
    assert size(step) == pytest.approx(size(full) / 3, rel=0.02) and not (step / "policy/optimizer").exists()
    assert (version(full), version(step)) == (2, 3)
    assert main(["export", str(step), str(tmp_path / "export")]) == 0
    exported, expected = (tiny.plain(folder).state_dict() for folder in (tmp_path / "export", whole.log / "model"))
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert (further := TinyRun(tmp_path / "further", "sft", step, steps=1))() == 0
    assert further.metrics()[0]["validation/val_loss"] == whole.metrics()[2]["validation/val_loss"]
    assert small(WITHOUT, steps=2) == 0 and AFRESH not in capsys.readouterr().out  # no step was left

    # What the checkpoint holds decides, and not what the key says now.
    assert whole(WITHOUT, steps=4) == 0 and AFRESH not in capsys.readouterr().out
    assert small(steps=4) == 0 and AFRESH in capsys.readouterr().out
    assert [version(run.checkpoints / "step_4") for run in (whole, small)] == [3, 2]
    assert differences(small.metrics()[3], whole.metrics()[3]) == []  # the same weights, data and rate
    assert small.metrics()[4]["train/loss"] != whole.metrics()[4]["train/loss"]
    assert whole("policy.optimizer.name=torch.optim.SGD", steps=5) == 0  # with no state, another optimizer may follow


def test_the_critic_is_saved_and_resumed_without_its_optimizer_too(new_run, capsys):
    run = new_run("grpo")
    (run.folder / "recipe.yaml").write_text((run.folder / "recipe.yaml").read_text().replace("grpo:", "ppo:"))
    run.algorithm = "ppo"
    assert run(WITHOUT, steps=1) == run(WITHOUT, "value.optimizer.kwargs.lr=0", steps=2) == 0
    assert AFRESH in capsys.readouterr().out and not list(run.checkpoints.rglob("optimizer"))
    saved = (tensors_in(run.checkpoints / f"step_{step}/value/weights") for step in (1, 2))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def assert_takes_a_first_step(build, folder, lr):
    """AdamW's first step moves each weight by the rate, against its gradient's sign. No later step does."""
    first, batch = build(), oracle.sample_batch()
    first.train(oracle.sample_batch(seed=1), NLLLoss())
    assert all(name.startswith("weights/") for name in first.save(folder)())
    (resumed := build()).load(folder, 1)
    before = oracle.gathered(resumed, "masters")
    torch.testing.assert_close(before, oracle.gathered(first, "masters"), rtol=0, atol=0)
    resumed.backward(batch, NLLLoss())
    gradients = oracle.gathered(resumed, "gradients")
    resumed.train(batch, NLLLoss())
    after = oracle.gathered(resumed, "masters")
    for name, gradient in gradients.items():
        torch.testing.assert_close(
            before[name] - after[name], lr * gradient / (gradient.abs() + 1e-8), atol=lr / 50, rtol=0
        )


@pytest.mark.parametrize(
    ("optimizer", "lora"),
    [({}, False), ({}, True), ({"cpu_offload": True}, False), ({"name": "bitsandbytes.optim.AdamW8bit"}, False)],
    ids=str,
)
def test_the_step_after_a_resume_is_a_new_optimizers_first(tiny_model, tmp_path, optimizer, lora):
    policy = oracle.policy_config(
        tiny_model("qwen3"),
        optimizer=optimizer | {"kwargs": {"lr": 2e-3, "weight_decay": 0}},
        scheduler={"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}},
        max_grad_norm=None,
        dtensor_cfg={"lora_cfg": {"enabled": lora}},
    )
    assert_takes_a_first_step(lambda: build_trainer(policy, LocalGroup("cpu"), save_optimizer=False), tmp_path, 1e-3)


def test_an_optimizer_that_has_state_from_the_start_resumes_too(tiny_model, tmp_path):
    optimizer = {"name": "torch.optim.Adagrad", "kwargs": {"lr": 1e-3, "eps": 1e-8}}  # its first step is like Adam's
    policy = oracle.policy_config(tiny_model("qwen3"), optimizer=optimizer, max_grad_norm=None)
    assert_takes_a_first_step(lambda: build_trainer(policy, LocalGroup("cpu"), save_optimizer=False), tmp_path, 1e-3)
