"""The example environments, and whole runs of several turns on a tiny model."""

import json
from pathlib import Path

import pytest
import torch

from examples.environments import calculator, guess
from tests import tiny
from tests.algorithms.conftest import command  # noqa: F401
from tests.rollouts import scripted

ROOT = Path(__file__).parents[2]
NOT_ARITHMETIC = "Error: use only numbers, + - * / and brackets."


def said(environment, reply, row):
    result = environment.step([[{"role": "assistant", "content": reply}]], [row])
    return result.observations[0]["content"], result.rewards[0], result.terminateds[0]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" 2 * (3 + -4)", "-2"),
        ("0.1 + 0.2", "0.3"),
        ("8 / (3 - 8 / 3)", "24"),
        ("-" * 199 + "1", "-1"),
        ("1 / 0", "Error: division by zero."),
        ("1+" * 100 + "1", "Error: use at most 200 characters."),
        *[(text, NOT_ARITHMETIC) for text in ("9 ** 9 ** 9", "1e999", "abs(1)", "(1)(2)", "...", "1 +", "", "()")],
    ],
    ids=lambda text: text[:16],
)
def test_the_calculator_does_arithmetic_and_nothing_else(expression, result):
    call = json.dumps({"name": "calculator", "arguments": {"expression": expression}})
    assert said(calculator.Calculator(), f"<tool_call>{call}</tool_call>", {"ground_truth": "1"}) == (result, 0, False)


def test_the_calculator_rewards_only_a_right_final_answer():
    replies = ["It is 1,234.", "1234 or 5", "", "<tool_call>1234", "<tool_call>" + "[" * 10**5]
    outcomes = [said(calculator.Calculator(), reply, {"ground_truth": "1234"})[1:] for reply in replies]
    assert outcomes == [(1, True), (0, True), (0, True), (0, False), (0, False)]


def test_the_puzzle_narrows_its_range_and_charges_for_wasted_guesses():
    game, puzzle = {"secret": 5, "low": 1, "high": 7}, guess.Guess({"penalty": 0.25})
    outcomes = [said(puzzle, reply, game) for reply in ("4", "3", "no", "Is it 6?", "5")]
    assert [outcome[1:] for outcome in outcomes] == [(0, False), (-0.25, False), (-0.25, False), (0, False), (1, True)]
    assert "from 5 to 7" in outcomes[2][0] and "from 5 to 5" in outcomes[3][0]


def test_a_run_of_three_turns_trains_on_what_was_sampled(command, tiny_model):  # noqa: F811
    recipe = {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 4, "max_num_steps": 2},
        "policy": {
            "model_name": tiny_model("qwen3"),
            "optimizer": {"kwargs": {"lr": 1e-2}},
            "generation": {"max_new_tokens": 6},
        },
        "data": {"train": {"dataset_name": f"{scripted.__file__}:rows", "env_name": "mine"}},
        "env": {"mine": {"class_path": f"{scripted.__file__}:Varied"}},
        "cluster": {"device": "cpu"},
    }
    result = command("grpo", recipe, "grpo.max_rollout_turns=3")
    assert result.status == 0, result.err
    metrics = result.lines("metrics")
    assert [(line["train/mean_turns"], int(line["train/reward"])) for line in metrics] == [(3, 7), (3, 7)]
    assert all(line["train/token_mult_prob_error"] < 1.001 and line["train/grad_norm"] > 0 for line in metrics)

    model, tokenizer, resplit = tiny.plain(tiny_model("qwen3")), tiny.tokenizer(), 0
    for sample in result.lines("train_data_step1"):
        ids, mask = torch.tensor(sample["token_ids"]), torch.tensor(sample["token_loss_mask"]).bool()
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[mask[1:], 0]
        torch.testing.assert_close(torch.tensor(sample["generation_logprobs"])[mask], expected, atol=1e-4, rtol=0)
        assert tokenizer.decode(ids[~mask], skip_special_tokens=True) == f"u:{sample['content'][0]}a:u:é?a:u:morea:"
        resplit += tokenizer.encode(tokenizer.decode(ids)) != ids.tolist()
    assert resplit  # stray bytes do not come back from text as the same ids


@pytest.mark.nightly
@pytest.mark.parametrize("name", ["calculator", "guess"])
def test_an_example_recipe_runs(command, tiny_model, tmp_path, name):  # noqa: F811
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    small = "max_num_steps=1 num_prompts_per_step=1 num_generations_per_prompt=2 max_val_samples=1"
    result = command(
        "grpo",
        {"defaults": str(ROOT / f"examples/configs/grpo_{name}.yaml"), "cluster": {"device": "cpu"}},
        f"policy.model_name={tiny_model('qwen3')}",
        "policy.generation.max_new_tokens=2",
        "logger.log_dir=logs",
        *(f"grpo.{key}" for key in small.split()),
    )
    assert result.status == 0, result.err
    # A random model calls no tool, and guesses no number.
    assert result.lines("metrics")[-1]["train/mean_turns"] == {"calculator": 1, "guess": 3}[name]
