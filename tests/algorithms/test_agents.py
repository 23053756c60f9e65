"""Whole runs in which agents on the real clients train a tiny model."""

import json
import re

import pytest

import nemo_rl
from tests.rollouts import users_agents

FILE = users_agents.__file__


def recipe(model, agent):
    return {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 4, "max_num_steps": 2},
        "policy": {
            "model_name": model,
            "max_total_sequence_length": 512,
            "optimizer": {"kwargs": {"lr": 3e-2}},
            "generation": {"max_new_tokens": 6, "temperature": 0.7},
        },
        "data": {"train": {"dataset_name": f"{FILE}:rows", "env_name": "mine"}},
        "env": {"mine": {"agent": f"{FILE}:{agent}"}},
        "cluster": {"device": "cpu"},
    }


@pytest.mark.parametrize(
    ("agent", "calls", "backend"),
    [
        ("on_openai", 3, "builtin"),
        ("on_responses", 2, "builtin"),
        ("on_anthropic", 2, "builtin"),
        ("on_openai_agents", 2, "builtin"),
        pytest.param("on_openai", 3, "vllm", marks=pytest.mark.engines),
    ],
)
def test_an_agent_trains_on_what_was_sampled(command, tiny_model, agent, calls, backend):
    result = command("grpo", recipe(tiny_model("qwen3"), agent), f"policy.generation.backend={backend}")
    assert result.status == 0, result.err
    metrics = result.lines("metrics")
    print([line["train/token_mult_prob_error"] for line in metrics])
    assert [(line["train/mean_turns"], line["train/reward_failures"]) for line in metrics] == [(calls, 0)] * 2
    assert all(line["train/token_mult_prob_error"] < 1.001 and line["train/grad_norm"] > 0 for line in metrics)
    assert metrics[-1]["train/kl_penalty"] > 0.01
    samples = result.lines("train_data_step2")
    assert len(samples) == 8 and all(("positions" in sample) == (agent == "on_openai") for sample in samples)
    for group in (samples[:4], samples[4:]):  # an episode counts once in the baseline, however it branches
        mean = sum(sample["rewards"] for sample in group) / 4
        assert all((sample["advantages"] > 0) == (sample["rewards"] > mean) for sample in group)


def test_a_run_goes_on_past_agents_that_fail_and_its_report_says_so(command, tiny_model, tmp_path):
    rows = [
        {"then": then, "input": {"any": ["shape"]}, "answer": ""}
        for then in ("raise", "hang", "bad request", "columns")
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = recipe(tiny_model(), "scripted") | {"data": {"train": {"data_path": "rows.jsonl", "env_name": "mine"}}}
    overrides = ["grpo.num_prompts_per_step=4", "grpo.max_num_epochs=2", "env.mine.timeout_seconds=2"]
    assert command("check", config, *overrides).status == 0
    result = command("grpo", config, *overrides)
    assert result.status == 0, result.err
    names = ("agent_errors", "agent_timeouts", "agent_bad_requests", "reward_failures", "reward")
    assert [[line[f"train/{name}"] for name in names] for line in result.lines("metrics")] == [[4, 4, 4, 8, 201.5]] * 2
    page = nemo_rl.report(result.folder).read_text()
    assert all(text in page for text in ("Agent errors", "Agent time-outs", "Bad requests", "no luck"))
    assert not any(re.search(rb"sk-[0-9a-f]{48}", file.read_bytes()) for file in result.folder.glob("*.json*"))


def test_a_run_whose_agent_never_calls_the_model_does_not_succeed(command, tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"calls": 0}\n' * 4)
    config = recipe(tiny_model(), "scripted") | {"data": {"train": {"data_path": "rows.jsonl", "env_name": "mine"}}}
    result = command("grpo", config)
    assert result.status == 1 and "no episode got a reply from the model" in result.err


@pytest.mark.parametrize("keys", [{"agent": f"{FILE}:scripted"}, {"agent_command": "true"}, {"tools": [f"{FILE}:add"]}])
def test_an_agent_or_tools_that_no_dataset_uses_get_a_warning(command, tiny_model, keys):
    unused = {"data": {"train": {"dataset_name": "arithmetic"}}, "env": {"mine": keys}}
    result = command("check", recipe(tiny_model(), "") | unused)
    assert "No dataset is scored by env.mine; set data.default.env_name=mine" in result.out + result.err


@pytest.mark.parametrize("kind", ["agent", "class"])
def test_eval_plays_whole_episodes(command, tiny_model, tmp_path, kind):
    from tests.rollouts import scripted

    rows, environment, turns = {
        "agent": (f"{FILE}:rows", {"agent": f"{FILE}:on_responses"}, 2),
        "class": (f"{scripted.__file__}:rows", {"class_path": f"{scripted.__file__}:Scripted"}, 3),
    }[kind]
    config = {
        "eval": {"save_path": "out", "max_rollout_turns": 3 if kind == "class" else 1},
        "generation": {"model_name": tiny_model(), "max_new_tokens": 4, "max_total_sequence_length": 256},
        "data": {"dataset_name": rows, "env_name": "mine"},
        "env": {"mine": environment},
    }
    result = command("eval", config)
    assert result.status == 0, result.err
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["mean_turns"], results["failed_scores"], results["samples"]) == (turns, 0, 8)
    assert kind == "agent" or results["mean_reward"] == 7


def test_eval_names_its_own_key_for_the_form_of_tool_calls(command, tiny_model):
    config = {
        "generation": {"model_name": tiny_model(), "max_new_tokens": 2, "max_total_sequence_length": 1024},
        "data": {"dataset_name": "arithmetic", "max_samples": 2},
        "env": {"arithmetic": {"tools": [f"{FILE}:add"]}},
    }
    result = command("eval", config)
    assert result.status == 0 and "; tokenizer.response_template can name" in result.out + result.err
