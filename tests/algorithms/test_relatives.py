"""PPO and GRPO's relatives as commands, on a tiny model."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl.algorithms.safe_rlhf import Multiplier
from nemo_rl.config.loading import SCHEMAS, command_of, load_recipe
from nemo_rl.config.schema.grpo import SafeRLHFConfig
from nemo_rl.preflight.rollouts import rollout_problems
from tests.algorithms import rewards
from tests.algorithms.test_async import CHECKPOINTS, untimed

RECIPES = Path(__file__).parents[2] / "examples/configs/recipes/llm"
METHOD = "grpo.adv_estimator.name"


def reward(name):
    return {"reward_function": f"{rewards.__file__}:{name}"}


def recipe(folder, algorithm="grpo", steps=12):
    return {
        algorithm: {"num_prompts_per_step": 2, "num_generations_per_prompt": 16, "max_num_steps": steps},
        "loss_fn": {"reference_policy_kl_penalty": 0},
        "policy": {"model_name": folder, "optimizer": {"kwargs": {"lr": 1e-2}}, "generation": {"max_new_tokens": 4}},
        "data": {"train": {"dataset_name": "arithmetic", "env_name": "mine"}},
        "env": {"mine": reward("letters"), "cost": reward("early_letters")},
        "cluster": {"device": "cpu"},
    }


def mean(lines, name):
    return sum(line[f"train/{name}"] for line in lines) / len(lines)


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", ["ppo.ppo_epochs=2", "value.optimizer.kwargs.lr=3e-3", "loss_fn.reference_policy_kl_penalty=0.001"]),
        ("grpo", [f"{METHOD}=remax", "loss_fn.entropy_bonus=0.001"]),
        ("grpo", [f"{METHOD}=online_dpo", "loss_fn.reference_policy_kl_penalty=0.1"]),
        (
            "grpo",
            [
                f"{METHOD}=reinforce_plus_plus",
                "loss_fn.reference_policy_kl_penalty=0.001",
                "loss_fn.use_kl_in_reward=true",
            ],
        ),
    ],
)
def test_it_learns(command, tiny_model, algorithm, overrides):
    lines = untimed(command(algorithm, recipe(tiny_model("qwen3"), algorithm), *overrides))
    assert mean(lines[-2:], "reward") > mean(lines[:2], "reward") + 0.2
    assert 1 <= lines[1]["train/token_mult_prob_error"] < 1.001 and lines[1]["train/logprob_drift"] < 1e-3


def test_remax_judges_samples_against_their_prompts_greedy_reply(command, tiny_model):
    overrides = (
        f"{METHOD}=remax",
        "grpo.num_prompts_per_step=1",
        "grpo.reward_scaling={enabled: true, target_min: 0.25}",
    )
    result = command("grpo", recipe(tiny_model("qwen3"), steps=1), *overrides)
    baseline = 0.25 + 0.75 * result.lines("metrics")[0]["train/greedy_reward"]
    samples = result.lines("train_data_step1")
    assert [s["advantages"] for s in samples] == pytest.approx([s["rewards"] - baseline for s in samples], abs=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", []),
        ("grpo", [f"{METHOD}=safe_rlhf"]),
        ("grpo", ["grpo.use_dynamic_sampling=true", "grpo.num_generations_per_prompt=2"]),
    ],
)
def test_a_resumed_run_has_its_value_model_its_multiplier_and_its_place_in_the_data(
    command, tiny_model, algorithm, overrides
):
    arguments = algorithm, recipe(tiny_model("qwen3"), algorithm, steps=3), *CHECKPOINTS, *overrides
    unbroken = untimed(command(*arguments))
    for step in (2, 3):
        shutil.rmtree(next(Path().glob(f"**/step_{step}")))
    assert untimed(command(*arguments)) == unbroken


def test_safe_rlhf_brings_a_cost_under_its_limit_and_an_unconstrained_run_does_not(command, tiny_model):
    arguments = "grpo", recipe(tiny_model("qwen3"), steps=25), f"{METHOD}=safe_rlhf", "grpo.safe_rlhf.cost_limit=0.1"
    arguments += (f"env.mine.reward_function={rewards.__file__}:early_letters_pay_double",)
    held = untimed(command(*arguments, "grpo.safe_rlhf.lambda_init=1", "grpo.safe_rlhf.lambda_lr=2"))[-5:]
    free = untimed(command(*arguments, "grpo.safe_rlhf.lambda_init=1e-8", "grpo.safe_rlhf.lambda_lr=0"))[-5:]
    print([(mean(run, "cost"), mean(run, "reward"), mean(run, "lambda")) for run in (held, free)])
    assert mean(held, "cost") < 0.1 < mean(free, "cost") and mean(held, "reward") > 0.4  # of the 0.5 that costs nothing


def test_keys_of_the_value_model_are_honoured_or_refused_under_their_own_names(command, tiny_model):
    keys = "tokenizer.name=other", "generation.temperature=0.1", "train_global_batch_size=7"
    arguments = "ppo", recipe(tiny_model("qwen3"), "ppo")
    refused = command(*arguments, *(f"value.{key}" for key in keys)).err
    assert all(key in refused for key in ("~value.tokenizer", "~value.generation", "value.train_global_batch_size=7"))
    lora = "value.dtensor_cfg.lora_cfg={enabled: true, target_modules: [none]}"
    assert "value.dtensor_cfg.lora_cfg: ['none']" in command(*arguments, lora).err
    unclipped = load_recipe(
        RECIPES / "ppo-smollm2-135m-1n1g-arithmetic.yaml", ["value.max_grad_norm=null"], SCHEMAS["ppo"]
    )
    assert (unclipped.recipe.value_model.max_grad_norm, unclipped.recipe.policy.max_grad_norm) == (None, 1)


def test_the_multiplier_follows_the_excess_cost_up_to_its_bound():
    multiplier = Multiplier(SafeRLHFConfig(lambda_init=2, lambda_lr=0.1, cost_limit=1))
    assert multiplier.mix(torch.tensor(4.0), torch.tensor(0.5)) == 1
    multiplier.update(0.5)
    assert multiplier.value == pytest.approx(2 * math.exp(-0.1))
    multiplier.update(1e9)
    assert multiplier.value == pytest.approx(5)


def test_dynamic_sampling_fills_a_step_with_mixed_groups_and_ignores_length_penalties(command, tiny_model):
    arguments = "grpo", recipe(tiny_model("qwen3"), steps=2), "grpo.use_dynamic_sampling=true"
    result = command(*arguments, "grpo.num_generations_per_prompt=2", "grpo.num_prompts_per_step=6")
    scores = [sample["rewards"] for sample in result.lines("train_data_step1")]
    assert len(scores) == 12 and all(a != b for a, b in zip(scores[::2], scores[1::2], strict=True))
    assert result.lines("metrics")[0]["train/dynamic_sampling_num_gen_batches"] > 1

    shaping = [
        f"grpo.reward_shaping.{key}" for key in ("enabled=true", "max_response_length=4", "overlong_buffer_length=4")
    ]
    stops = f"policy.generation.stop_token_ids={list(range(3, 90))}"
    result = command(*arguments, *shaping, stops, f"env.mine.reward_function={rewards.__file__}:nothing")
    assert len({sample["rewards"] for sample in result.lines("train_data_step1")}) > 1
    assert result.lines("metrics")[0]["train/dynamic_sampling_num_gen_batches"] == 10
    assert result.lines("metrics")[0]["train/grad_norm"] == 0
    assert "2 groups too few" in result.out + result.err


def test_overlong_filtering_trains_only_on_samples_that_ended(command, tiny_model):
    stops = f"policy.generation.stop_token_ids={list(range(3, 40))}"
    result = command("grpo", recipe(tiny_model("qwen3"), steps=1), "grpo.overlong_filtering=true", stops)
    found = {(sample["finish_reason"], any(sample["token_loss_mask"])) for sample in result.lines("train_data_step1")}
    assert found == {("stop", True), ("length", False)}


@pytest.mark.parametrize("file", sorted(RECIPES.glob("*smollm2*-arithmetic*.yaml")), ids=lambda file: file.stem)
def test_a_bundled_recipe_has_no_keys_that_clash(file):
    assert list(rollout_problems(load_recipe(file, [], SCHEMAS[command_of(file)]).recipe)) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss_fn.sequence_level_importance_ratios=true"], "override with loss_fn.token_level_loss=false"),
        (["loss_fn.use_cispo=true", "loss_fn.disable_ppo_ratio=true"], "keep one"),
        (["loss_fn.truncated_importance_sampling_ratio=2"], "use_importance_sampling_correction=true"),
        (["loss_fn.use_kl_in_reward=true"], "only PPO and REINFORCE++"),
        (["loss_fn.force_on_policy_ratio=true", "policy.train_global_batch_size=32"], "2 optimizer steps"),
        ([f"{METHOD}=online_dpo"], "must be above 0"),
        ([f"{METHOD}=remax", "grpo.use_dynamic_sampling=true"], "does not go with `remax`"),
        (["grpo.safe_rlhf.cost_limit=0.1"], "adv_estimator.name=safe_rlhf"),
        (["loss_fn.truncated_importance_sampling_type=icepop"], "needs loss_fn.truncated_importance_sampling_ratio"),
        (["loss_fn.use_cispo=true", "loss_fn.ratio_clip_c=3"], "ratio_clip_c=null"),
        (
            [
                "grpo.reward_shaping={enabled: true, stop_properly_penalty_coef: 0}",
                "grpo.reward_scaling={enabled: true, target_min: -1}",
            ],
            "favour samples that were cut off",
        ),
        (["grpo.reward_shaping.enabled=true"], "max_response_length is missing"),
    ],
)
def test_keys_that_clash_are_refused(overrides, message):
    (problem,) = rollout_problems(load_recipe(RECIPES / "../../quickstart.yaml", overrides, SCHEMAS["grpo"]).recipe)
    assert message in problem
