"""The commands for images, from a data file to an exported model."""

import json
import shutil

import pytest
import torch
from transformers import AutoImageProcessor, AutoProcessor

from nemo_rl.cli.main import main
from tests import tiny_vision
from tests.algorithms.test_async import CHECKPOINTS, untimed
from tests.algorithms.test_engines import apart, assert_on_policy_after_large_updates, recipe
from tests.tiny_vision import picture

nightly = pytest.mark.nightly
ROWS = [
    {"input": "<image>What?", "images": [picture(0)], "output": "1"},
    {"input": "<image>What?", "images": [picture(1)], "output": "2"},
    {"input": "<image> or <image>?", "images": [picture(2, (16, 40)), picture(0)], "output": "3"},
    {"input": "No picture.", "images": [], "output": "4"},
]


@pytest.fixture
def rows(tmp_path):
    with (tmp_path / "rows.jsonl").open("w") as file:
        for number, row in enumerate(ROWS):
            names = [f"{number}_{index}.png" for index in range(len(row["images"]))]
            for name, image in zip(names, row["images"], strict=True):
                (tmp_path / name).write_bytes(image)
            print(json.dumps(row | {"images": names}), file=file)
    return str(tmp_path / "rows.jsonl")


def grpo(folder, backend, rows):
    settings = recipe(folder, backend)
    settings["grpo"] |= {"num_prompts_per_step": 4, "num_generations_per_prompt": 4, "max_num_epochs": 3}
    settings["data"]["train"] = {"data_path": rows, "env_name": "mine"}
    return settings


@pytest.mark.parametrize(
    "family", [f if f == "idefics3" else pytest.param(f, marks=nightly) for f in tiny_vision.FAMILIES]
)
def test_sft_leaves_a_model_and_a_processor_that_transformers_runs(command, tiny_vlm, rows, tmp_path, family):
    changes = {"do_image_splitting": False} if family == "idefics3" else {}
    settings = {
        "sft": {"max_num_steps": 2, "max_num_epochs": 2, "val_at_end": True},
        "policy": {"model_name": tiny_vlm(family), "train_global_batch_size": 4, "optimizer": {"kwargs": {"lr": 1e-2}}}
        | {"tokenizer": {"processor_kwargs": changes}},
        "data": {"train": {"data_path": rows}, "validation": {"data_path": rows}},
        "checkpointing": {"enabled": True, "checkpoint_dir": "saved"},
        "cluster": {"device": "cpu"},
    }
    result = command("vlm_sft", settings)
    assert result.status == 0, result.err
    assert main(["export", "saved/step_2", "exported"]) == 0
    first, last = result.lines("metrics")
    assert last["validation/val_loss"] < first["train/loss"] - 0.3
    for folder in (result.folder / "model", tmp_path / "exported"):
        # The other families' processors load only with torchvision.
        made = (
            AutoProcessor.from_pretrained(folder) if family in ("idefics3", "gemma3") else tiny_vision.processor(family)
        )
        logprobs = [tiny_vision.reply_logprobs(tiny_vision.plain(folder), made, row) for row in ROWS]
        assert -torch.cat(logprobs).mean().item() == pytest.approx(last["validation/val_loss"], rel=1e-5)

    scored = {"generation": {"model_name": "saved/step_2", "max_new_tokens": 2}, "cluster": {"device": "cpu"}}
    result = command("eval", scored | {"data": {"data_path": rows, "env_name": "arithmetic"}})
    assert result.status == 0 and "does not see" not in result.out + result.err


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl", []),
        pytest.param("gemma3", ["grpo.max_rollout_turns=2"], marks=nightly),
        pytest.param("qwen3_5", ["cluster.gpus_per_node=2"], marks=nightly),
        pytest.param(
            "gemma4", ["cluster.gpus_per_node=2", "policy.dtensor_cfg.context_parallel_size=2"], marks=nightly
        ),
    ],
)
def test_grpo_stays_on_policy_with_the_built_in_engine(command, tiny_vlm, rows, family, overrides):
    assert_on_policy_after_large_updates(command("vlm_grpo", grpo(tiny_vlm(family), "builtin", rows), *overrides))


@nightly
def test_rollouts_that_a_checkpoint_kept_get_their_images_back(command, tiny_vlm, rows, tmp_path):
    settings = grpo(tiny_vlm("gemma3"), "builtin", rows)
    ahead = [*apart(1, 1), "grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=true"]
    ahead += [*CHECKPOINTS, "policy.optimizer.kwargs.lr=1e-3"]
    unbroken = untimed(command("vlm_grpo", settings, *ahead))
    shutil.rmtree(next(tmp_path.glob("**/step_3")))
    resumed = untimed(command("vlm_grpo", settings, *ahead))
    assert resumed[-1]["train/avg_trajectory_age"] == 1
    assert resumed[-1] == pytest.approx(unbroken[-1], rel=1e-4, abs=1e-6)


@nightly
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize("override", ["policy.precision=bfloat16", "policy.dtensor_cfg.lora_cfg.enabled=true"])
def test_grpo_runs_in_bf16_and_with_adapters(command, tiny_vlm, rows, family, override):
    result = command("vlm_grpo", grpo(tiny_vlm(family), "builtin", rows), override)
    assert result.status == 0, result.err
    metrics = result.lines("metrics")
    assert max(line["train/token_mult_prob_error"] for line in metrics) < (1.001 if "lora" in override else 1.05)
    assert metrics[-1]["train/kl_penalty"] > 0.01


@pytest.mark.engines
@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(f, marks=nightly) for f in ("gemma4", "qwen2_5_vl", "qwen3_vl", "idefics3"))]
)
def test_grpo_stays_on_policy_with_vllm(command, tiny_vlm, rows, family):
    assert_on_policy_after_large_updates(command("vlm_grpo", grpo(tiny_vlm(family), "vllm", rows)))


@pytest.mark.gpu
@pytest.mark.engines
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])  # on a CPU, vLLM cannot run Qwen3.5
def test_grpo_stays_near_the_policy_with_vllm_on_cuda(command, tiny_vlm, rows, family):
    result = command("vlm_grpo", grpo(tiny_vlm(family), "vllm", rows), "cluster.device=cuda")
    assert result.status == 0, result.err
    assert max(line["train/token_mult_prob_error"] for line in result.lines("metrics")) < 1.05


def test_a_teacher_must_take_the_students_pixels(command, tiny_vlm, rows, tmp_path):
    other = shutil.copytree(tiny_vlm("gemma3"), tmp_path / "other")
    AutoImageProcessor.from_pretrained(other, size={"height": 32, "width": 32}).save_pretrained(other)
    teacher = {"model_name": str(other), "tokenizer": {"processor_kwargs": {"do_normalize": False}}}
    settings = {"policy": {"model_name": tiny_vlm("gemma3"), "is_vlm": True}, "teacher": teacher}
    result = command("distillation", settings | {"data": {"train": {"data_path": rows}}})
    message = " ".join(result.err.split())
    assert "remove teacher.tokenizer.processor_kwargs" in message and "takes images in another form" in message


def test_vllm_is_refused_for_smolvlm2(command, tiny_vlm, rows):
    result = command("vlm_grpo", grpo(tiny_vlm("smolvlm"), "vllm", rows))
    assert result.status == 2 and "num2words" in result.err


@pytest.mark.parametrize(("backend", "title"), [("sglang", "SGLang"), ("trtllm", "TensorRT-LLM")])
def test_an_engine_that_gets_no_images_is_refused_by_name(command, tiny_vlm, rows, backend, title):
    result = command("vlm_grpo", grpo(tiny_vlm("gemma3"), backend, rows))
    assert result.status == 2 and f"images are not passed to {title}" in " ".join(result.err.split())
