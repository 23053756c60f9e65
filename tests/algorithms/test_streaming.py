"""Runs whose gradients are accumulated during generation, and whose tokens stay off the driver, equal plain ones."""

import threading
from contextlib import nullcontext

import pytest

from nemo_rl.checks.rehearsal import task
from nemo_rl.cluster.actors import serialization
from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.generation.generator import WorkerGenerator
from nemo_rl.training.accumulation import GradientSum
from tests.algorithms import rewards
from tests.algorithms.test_async import untimed

APART = ["policy.generation.colocated.enabled=false", "policy.generation.colocated.resources.gpus_per_node=1"]
APART += ["cluster.gpus_per_node=2"]
SEEDED = ["grpo.val_at_end=true", "grpo.max_val_samples=4", "data.train.split_validation_size=0.1"]


@pytest.fixture
def recipe(tiny_model):
    return {
        "grpo": {"num_prompts_per_step": 4, "num_generations_per_prompt": 4, "max_num_steps": 2},
        "policy": {
            "model_name": tiny_model("qwen3"),
            "optimizer": {"name": "torch.optim.SGD", "kwargs": {"lr": 0.1}},
            "generation": {"max_new_tokens": 12, "stop_token_ids": list(range(20, 60))},
        },
        "data": {"train": {"dataset_name": "arithmetic", "env_name": "mine"}},
        "env": {"mine": {"reward_function": f"{rewards.__file__}:letters", "score_by_group": True}},
        "cluster": {"device": "cpu"},
    }


def outcome(result):
    """The metrics, and the records of the last step."""
    return untimed(result), result.lines("train_data_step2")


def assert_same(ours, expected):
    assert ours[0] == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in expected[0]]
    for record, wanted in zip(ours[1], expected[1], strict=True):
        assert record == wanted | {"generation_logprobs": pytest.approx(wanted["generation_logprobs"], abs=1e-4)}
    assert all(line["train/grad_norm"] > 0 for line in ours[0])


@pytest.fixture
def two_pools(monkeypatch):
    def use():
        pools = Cluster(LocalGroup("cpu"), LocalGroup("cpu"))
        monkeypatch.setattr("nemo_rl.run.launch.start_cluster", lambda *_: nullcontext(pools))

    return use


@pytest.mark.parametrize("overrides", [[], ["loss_fn.token_level_loss=false", "grpo.overlong_filtering=true"]])
def test_the_first_groups_are_trained_on_before_the_last_has_come(command, recipe, two_pools, monkeypatch, overrides):
    expected = outcome(command("grpo", recipe, *overrides))
    added, add, generate = threading.Semaphore(0), GradientSum.add, WorkerGenerator.generate

    def slow_at_the_end(generator, requests, sampling, on_result):
        *groups, last = generate(generator, requests, sampling)
        for index, group in reversed(list(enumerate(groups))):
            on_result(index, group)
        assert all(added.acquire(timeout=60) for _ in groups)
        on_result(len(groups), last)
        assert added.acquire(timeout=60)

    monkeypatch.setattr(GradientSum, "add", lambda *args, **keys: (add(*args, **keys), added.release()))
    monkeypatch.setattr(WorkerGenerator, "generate", slow_at_the_end)
    two_pools()
    assert_same(outcome(command("grpo", recipe, *overrides, *APART)), expected)


def test_a_streamed_run_repeats_and_resumes_bit_for_bit(command, recipe, two_pools):
    two_pools()
    expected = outcome(command("grpo", recipe, *APART))
    command("grpo", recipe, *APART, "checkpointing.enabled=true", "grpo.max_num_steps=1")
    assert outcome(command("grpo", recipe, *APART, "checkpointing.enabled=true")) == expected


@pytest.mark.parametrize(
    ("env", "turns"),
    [
        ({"class_path": f"{task.__name__}.Again"}, 2),
        pytest.param({"agent": f"{task.__name__}.agent"}, 1, marks=pytest.mark.nightly),
    ],
)
def test_episodes_of_several_calls_are_streamed_too(command, recipe, two_pools, monkeypatch, tmp_path, env, turns):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "q{number}"}}\n' for number in range(8)))
    recipe |= {"env": {"mine": env}, "data": {"train": {"data_path": "rows.jsonl", "env_name": "mine"}}}
    recipe["grpo"]["max_rollout_turns"] = turns
    expected, groups, add = untimed(command("grpo", recipe)), [], GradientSum.add

    def adding(gradient, batch, **keys):
        groups.append(batch.samples["group"].unique().tolist())
        add(gradient, batch, **keys)

    monkeypatch.setattr(GradientSum, "add", adding)
    two_pools()
    assert untimed(command("grpo", recipe, *APART)) == [pytest.approx(own, rel=1e-4, abs=1e-6) for own in expected]
    assert groups == [[0], [1], [2], [3]] * 2 and expected[0]["train/grad_norm"] > 0


def test_with_a_rollout_worker_the_driver_fetches_no_token(command, recipe, monkeypatch):
    overrides = ["grpo.overlong_filtering=true"]
    expected = outcome(command("grpo", recipe, *overrides))
    monkeypatch.setattr(serialization._Stored, "__call__", lambda _: pytest.fail("the driver has fetched a value"))
    assert_same(outcome(command("grpo", recipe, *overrides, *APART, "cluster.rollout_workers=1")), expected)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "overrides",
    [
        ["cluster.rollout_workers=2", "grpo.seq_logprob_error_threshold=2", *SEEDED],
        ["policy.train_global_batch_size=8", "env.mine.score_by_group=false", "grpo.use_dynamic_sampling=true"],
        ["grpo.adv_estimator.name=reinforce_plus_plus", "policy.dtensor_cfg.tensor_parallel_size=2"],
        ["grpo.adv_estimator.name=online_dpo"],
    ],
)
def test_other_recipes_give_the_same_with_rollout_workers(command, recipe, overrides):
    expected = outcome(
        command("grpo", recipe, *(own for own in overrides if not own.startswith(("cluster", "policy.dt"))))
    )
    found = command("grpo", recipe, "cluster.gpus_per_node=2", "cluster.rollout_workers=1", *overrides)
    assert_same(outcome(found), expected)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [([], "its one worker runs there"), ([*APART, "grpo.max_rollout_turns=2"], "multi-turn episodes are played there")],
)
def test_rollout_workers_that_could_do_nothing_are_refused(command, recipe, overrides, cause):
    result = command("check", recipe, "cluster.rollout_workers=1", *overrides)
    assert result.status == 2 and cause in " ".join(result.err.split())
