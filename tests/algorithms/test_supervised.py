"""SFT, DPO and reward models from the command line, on a tiny model."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.training import oracle


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def recipe_for(algorithm, folder, rows, **policy):
    return {
        algorithm: {"val_at_start": True, "val_at_end": True, "max_num_epochs": 3},
        "policy": {"model_name": folder, "train_global_batch_size": 4, "optimizer": {"kwargs": {"lr": 1e-2}}} | policy,
        "data": {
            "train": {"data_path": write_rows("train.jsonl", rows[:20])},
            "validation": {"data_path": write_rows("held.jsonl", rows[20:])},
        },
        "cluster": {"device": "cpu"},
    }


def answers(count=33):
    return [{"prompt": f"q{index}", "completion": "yes" * (1 + index % 4)} for index in range(count)]


def pairs(count=33):
    return [{"prompt": f"q{index}", "chosen": f"{index} please", "rejected": f"{index} NO"} for index in range(count)]


@pytest.mark.parametrize("lora", [False, True])
def test_sft_learns_and_each_of_13_validation_rows_counts_once_at_batch_4(command, tiny_model, lora):
    result = command("sft", recipe_for("sft", tiny_model(), answers(), dtensor_cfg={"lora_cfg": {"enabled": lora}}))
    metrics = result.lines("metrics")
    before, after = (metrics[at]["validation/val_loss"] for at in (0, -1))
    assert len(metrics) == 1 + 15 and after < 0.8 * before
    assert before == pytest.approx(oracle.completion_loss(tiny.plain(tiny_model()), answers()[20:]), rel=1e-5)
    assert after == pytest.approx(oracle.completion_loss(tiny.plain(result.folder / "model"), answers()[20:]), rel=1e-4)


def test_named_validation_sets_are_scored_apart(command, tiny_model):
    recipe = recipe_for("sft", tiny_model(), answers())
    sets = {"few": answers()[20:22], "rest": answers()[22:]}
    recipe["data"]["validation"] = [
        {"name": name, "data_path": write_rows(f"{name}.jsonl", rows)} for name, rows in sets.items()
    ]
    first = command("sft", recipe, "sft.max_num_steps=1").lines("metrics")[0]
    model = tiny.plain(tiny_model())
    assert first == pytest.approx(
        {"step": 0} | {f"validation-{n}/val_loss": oracle.completion_loss(model, rows) for n, rows in sets.items()}
    )


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_starts_at_ln_2_and_learns_the_preference(command, tiny_model, lora):
    metrics = command(
        "dpo", recipe_for("dpo", tiny_model(), pairs(), dtensor_cfg={"lora_cfg": {"enabled": lora}})
    ).lines("metrics")
    assert [metrics[0]["validation-default/loss"], metrics[1]["train/loss"]] == pytest.approx(
        [math.log(2)] * 2, abs=1e-6
    )
    assert metrics[-1]["validation-default/accuracy"] == 1 and metrics[-1]["train/preference_loss"] < 0.5


@pytest.mark.parametrize("lora", [False, True])
def test_a_reward_model_learns_and_its_export_gives_the_validation_loss(command, tiny_model, lora):
    result = command(
        "rm", recipe_for("rm", tiny_model(), pairs(), dtensor_cfg={"lora_cfg": {"enabled": lora}}), "rm.max_num_steps=4"
    )
    model = AutoModelForSequenceClassification.from_pretrained(result.folder / "model")
    scores = torch.tensor(
        [
            [model(oracle.chat_ids(row["prompt"], row[side])).logits.item() for side in ("chosen", "rejected")]
            for row in pairs()[20:]
        ]
    )
    last = result.lines("metrics")[-1]
    assert last["validation-default/accuracy"] == 1
    assert last["validation-default/loss"] == pytest.approx(
        -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean().item(), rel=1e-3
    )


def test_check_marks_the_trained_tokens_and_counts_what_is_cut(command, tiny_model):
    out = command("check", recipe_for("sft", tiny_model(), answers(), max_total_sequence_length=18)).out
    assert "<bos>u:q0<eos>a:⟦yes<eos>⟧" in out
    assert "Of all 20 rows, 8 cut and 0 dropped" in out  # five with four words; three with three and two digits


def test_epochs_that_end_a_run_before_its_steps_are_announced(command, tiny_model):
    result = command("sft", recipe_for("sft", tiny_model(), answers()), "sft.max_num_epochs=1", "sft.max_num_steps=9")
    assert "sft.max_num_epochs=1 ends the run after 5 steps" in result.out and result.lines("metrics")[-1]["step"] == 5


def test_an_adapter_target_that_matches_nothing_is_refused(command, tiny_model):
    lora = {"lora_cfg": {"enabled": True, "target_modules": ["q_proj", "qkv"]}}
    result = command("sft", recipe_for("sft", tiny_model(), answers(), dtensor_cfg=lora))
    assert result.status == 2 and "['qkv'] matches no linear layer" in result.err and "'v_proj'" in result.err
