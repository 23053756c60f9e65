"""GRPO from the command line, on a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from nemo_rl.batch import Batch
from tests import tiny
from tests.algorithms import rewards
from tests.cluster.two_nodes import two_nodes
from tests.training import oracle

ROOT = Path(__file__).parents[2]


@pytest.fixture
def recipe(tiny_model):
    return {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 8, "max_num_steps": 2, "max_val_samples": 5},
        "policy": {
            "model_name": tiny_model("qwen3"),
            "optimizer": {"kwargs": {"lr": 1e-2}},
            "generation": {"max_new_tokens": 4},
        },
        "data": {"train": {"dataset_name": "arithmetic", "split_validation_size": 8, "env_name": "mine"}},
        "env": {"mine": {"reward_function": f"{rewards.__file__}:letters"}},
        "cluster": {"device": "cpu"},
    }


def untimed(lines):
    return [{name: value for name, value in line.items() if not name.startswith("timing")} for line in lines]


def test_a_run_learns_and_leaves_what_the_docs_promise(command, recipe):
    result = command("grpo", recipe, "grpo.max_num_steps=25", "grpo.val_at_start=true", "grpo.val_at_end=true")
    assert (result.status, result.err) == (0, "")
    metrics = result.lines("metrics")
    assert [line["step"] for line in metrics] == list(range(26))
    accuracy = {line["step"]: line["validation/accuracy"] for line in metrics if "validation/accuracy" in line}
    assert list(accuracy) == [0, 10, 20, 25] and accuracy[0] < 0.3 and accuracy[25] > 0.7
    assert max(line["train/token_mult_prob_error"] for line in metrics[1:]) < 1.0001
    assert metrics[1]["train/kl_penalty"] < 1e-9 and metrics[-1]["train/kl_penalty"] > 0.1
    train = "loss grad_norm lr reward kl_penalty approx_entropy token_mult_prob_error gen_kl_error"
    timing = "total_step_time generation policy_training policy_and_reference_logprobs"
    assert {f"train/{name}" for name in train.split()} | {f"timing/train/{name}" for name in timing.split()} <= metrics[
        1
    ].keys()

    events = EventAccumulator(str(result.folder / "tensorboard")).Reload().Scalars("train/reward")
    assert [(event.step, event.value) for event in events] == [
        (m["step"], pytest.approx(m["train/reward"])) for m in metrics[1:]
    ]
    assert "step 25/25" in result.out and "ETA" in result.out and "What is" in result.out
    assert result.out.endswith("Saved the model to logs/exp_001/model\n")
    ids = AutoTokenizer.from_pretrained(result.folder / "model").apply_chat_template(
        [{"role": "user", "content": "What is 1 plus 2?"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    assert tiny.tokenizer().decode(tiny.plain(result.folder / "model")(ids).logits[0, -1].argmax()).islower()
    assert yaml.safe_load((result.folder / "config.yaml").read_text())["grpo"]["max_num_steps"] == 25


def test_the_dump_holds_the_ids_as_sampled_with_their_logprobs(command, recipe, tiny_model):
    samples = command("grpo", recipe, "policy.generation.temperature=0.7").lines("train_data_step1")
    batch = Batch.from_lists([s["token_ids"] for s in samples], [s["token_loss_mask"] for s in samples])
    dumped = torch.tensor([value for sample in samples for value in sample["generation_logprobs"]])
    torch.testing.assert_close(dumped, oracle.logprobs(tiny.plain(tiny_model("qwen3")), batch, 0.7), atol=2e-5, rtol=0)
    assert [sample["group"] for sample in samples] == [0] * 8 + [1] * 8
    assert all(s["rewards"] == rewards.letters([[{"content": s["content"][-1]}]])[0] for s in samples)
    # Random bytes are not text, so tokenising the reply again would give other ids than were trained on.
    replies = [(s["token_ids"][-sum(s["token_loss_mask"]) :], s["content"][-1]) for s in samples]
    assert any(tiny.tokenizer().encode(text) != ids for ids, text in replies if len(ids) == 4)


def test_the_seed_decides_a_run_and_neither_validation_nor_micro_batches_do(command, recipe):
    def run(*overrides):
        result = command("grpo", recipe, *overrides)
        lines = [{name: v for name, v in line.items() if name.startswith("train/")} for line in result.lines("metrics")]
        return [line for line in lines if line], [sample["token_ids"] for sample in result.lines("train_data_step2")]

    first = run()
    assert run("grpo.val_at_start=true", "grpo.val_period=1") == first
    assert run("grpo.seed=1")[1] != first[1]
    metrics, ids = run("policy.sequence_packing.enabled=false", "policy.share_prefixes=false")
    assert ids == first[1] and metrics == [pytest.approx(line, rel=1e-3, abs=1e-6) for line in first[0]]


@pytest.mark.parametrize(
    "overrides",
    [
        ["policy.train_global_batch_size=4", "loss_fn.use_importance_sampling_correction=true"],
        ["policy.generation.top_k=20", "policy.generation.top_p=0.9", "policy.generation.temperature=1.3"],
        ["policy.dtensor_cfg.lora_cfg.enabled=true", "loss_fn.token_level_loss=false"],
    ],
)
def test_the_trainer_sees_the_samplers_probabilities_after_an_update(command, recipe, overrides):
    last = command("grpo", recipe, *overrides).lines("metrics")[-1]
    assert 1 <= last["train/token_mult_prob_error"] < 1.0001 and last["train/kl_penalty"] > 1e-3
    assert (last["train/probs_ratio"] != 1) == ("policy.train_global_batch_size=4" in overrides)


def test_the_same_prompt_twice_makes_two_groups_and_a_failed_score_is_counted(command, recipe):
    Path("rows.jsonl").write_text('{"input": "same", "output": "1"}\n' * 2)
    recipe["data"] = {"train": {"data_path": "rows.jsonl", "env_name": "mine"}}
    result = command("grpo", recipe, f"env.mine.reward_function={rewards.__file__}:fails_on_the_first")
    samples, (metrics,) = result.lines("train_data_step1"), result.lines("metrics")
    assert {sample["group"] for sample in samples} == {0, 1} and {sample["advantages"] for sample in samples} == {0}
    assert [s["token_ids"] for s in samples[:8]] != [s["token_ids"] for s in samples[8:]]
    assert (
        metrics["train/reward"] == -1
        and metrics["train/reward_failures"] == sum(s["rewards"] is None for s in samples) > 0
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("grpo.num_prompt_per_step=4", ["grpo.num_prompt_per_step", "grpo.num_prompts_per_step"]),
        ("data.train={data_path:nowhere.jsonl,dataset_name:ResponseDataset}", ["nowhere.jsonl"]),
        ("data.train={data_path:bad.jsonl,dataset_name:ResponseDataset}", ["bad.jsonl:2"]),
        ("policy.model_name=./no/such/model", ["policy.model_name=./no/such/model", "neither a folder nor"]),
        ("policy.max_total_sequence_length=8", ["no room to generate", "max_total_sequence_length"]),
        (f"env.mine.reward_function={rewards.__file__}:raises", ["ZeroDivisionError", "rewards.py:14"]),
        ("policy.train_global_batch_size=6", ["does not divide a rollout's 16 samples", "use 4 or 8"]),
        ("policy.optimizer.kwargs.beta=0.9", ["policy.optimizer", "betas"]),
        ("policy.generation.stop_token_ids=[999]", ["stop_token_ids has 999", "below 259"]),
        ("data.train={data_path:open.jsonl,dataset_name:ResponseDataset,env_name:math}", ["data.train", "answer"]),
        ("logger.log_dir=bad.jsonl/logs", ["logger.log_dir", "cannot be written"]),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(command, recipe, override, expected):
    Path("bad.jsonl").write_text('{"input": "a", "output": "1"}\n{"input": "b", "output": }\n')
    Path("open.jsonl").write_text('{"input": "a"}\n' * 12)
    result = command("grpo", recipe, override)
    assert result.status == 2 and len(result.err) < 700 and "Traceback" not in result.err
    assert all(part in result.err for part in expected), result.err


def test_a_hub_model_that_cannot_be_had_fails_a_run_and_is_unchecked_by_check(command, recipe, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    recipe["policy"]["model_name"] = "nobody/no-such-model"
    run, check = command("grpo", recipe), command("check", recipe)
    assert run.status == 2 and "could not be fetched" in run.err and run.err.count("\n") == 1
    assert check.status == 0 and "nobody/no-such-model" in check.out.partition("Not checked")[2]


def test_check_reports_every_problem_at_once_and_loads_no_weights(command, recipe, monkeypatch, tmp_path):
    folder = Path(tiny.save(tmp_path / "smol", "llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=72))
    monkeypatch.setattr("nemo_rl.models.tensor_files._read", lambda *_: pytest.fail("a stored tensor was read"))
    recipe["policy"]["model_name"] = str(folder)
    good = command("check", recipe)
    assert good.status == 0 and "2 prompts × 8 = 16 samples" in good.out and "optimizer state" in good.out
    overrides = ["grpo.sed=1", "policy.train_global_batch_size=5", "data.train.prompt_file=gone.txt"]
    bad = command("check", recipe, *overrides, "cluster.gpus_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2")
    assert bad.status == 2 and "4 problems" in bad.err
    assert all(part in bad.err for part in ["grpo.seed", "use 2 or 4", "gone.txt", "use one of [1, 3, 9]"])


def test_text_from_data_cannot_drive_the_terminal(command, recipe):
    Path("rows.jsonl").write_text((json.dumps({"input": "[red]\x1b[2Jhi[/]", "output": "1"}) + "\n") * 4)
    recipe["data"] = {"train": {"data_path": "rows.jsonl", "env_name": "mine", "split_validation_size": 1}}
    for name in ("grpo", "check"):
        out = command(name, recipe, "grpo.val_at_end=true").out
        assert "[red]\\x1b[2Jhi[/]" in out and "\x1b" not in out


def test_each_of_several_rewards_is_logged_by_itself(command, recipe):
    parts = [("a", 3, "letters"), ("b", 1, "letters"), ("flaky", 0, "fails_on_the_first")]
    functions = [{"name": n, "weight": w, "reward_function": f"{rewards.__file__}:{f}"} for n, w, f in parts]
    line = command("grpo", recipe | {"env": {"mine": {"reward_functions": functions}}}).lines("metrics")[0]
    assert line["train/reward/a"] == line["train/reward/b"] == pytest.approx(line["train/reward"]) != 0
    assert (line["train/reward/flaky"], line["train/reward_failures"]) == (-1, 0)


def test_two_nodes_train_on_one_and_generate_on_the_other_as_one_worker_does(command, recipe):
    """Also the one test of the example script as a process: its terminal has no library's noise."""
    expected = untimed(command("grpo", recipe).lines("metrics"))
    pool = "policy.generation.colocated"
    arguments = ["cluster.num_nodes=2", f"{pool}.enabled=false", f"{pool}.resources.num_nodes=1"]
    with two_nodes():
        script = [sys.executable, ROOT / "examples/run_grpo.py", "--config", "recipe.yaml", *arguments]
        done = subprocess.run(script, capture_output=True, text=True, timeout=400, env=os.environ)
    assert (done.returncode, done.stderr) == (0, "")
    lines = [json.loads(line) for line in Path("logs/exp_002/metrics.jsonl").read_text().splitlines()]
    assert untimed(lines) == [pytest.approx(line, rel=1e-3, abs=1e-6) for line in expected]
