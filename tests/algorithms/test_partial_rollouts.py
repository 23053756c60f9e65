"""Whole runs with partial rollouts, on a tiny model whose samples end at uneven lengths."""

import shutil
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import pytest
import torch

from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import RunError
from nemo_rl.rollouts.episodes import EpisodeRunner
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.training.trainer import MeshTrainer
from tests import tiny
from tests.algorithms import rewards
from tests.algorithms.test_async import CHECKPOINTS, untimed
from tests.algorithms.test_vision import rows  # noqa: F401
from tests.generation.harness import plain_logprobs

OFF, FROZEN = "grpo.partial_rollout.enabled=false", "policy.optimizer.kwargs.lr=0"
STEPS, BUDGET = 5, 6


@pytest.fixture
def recipe(tiny_model):
    loop = {"num_prompts_per_step": 4, "num_generations_per_prompt": 2, "max_num_steps": STEPS}
    return {
        "grpo": loop | {"partial_rollout": {"enabled": True, "token_budget": BUDGET}},
        "loss_fn": {"use_importance_sampling_correction": True, "reference_policy_kl_penalty": 0},
        "policy": {
            "model_name": tiny_model("qwen3"),
            "optimizer": {"kwargs": {"lr": 3e-3}},
            "generation": {"max_new_tokens": 3 * BUDGET, "stop_token_ids": list(range(3, 40))},
        },
        "data": {"train": {"dataset_name": "arithmetic", "env_name": "mine", "split_validation_size": 4}},
        "env": {"mine": {"reward_function": f"{rewards.__file__}:letters"}},
        "cluster": {"device": "cpu"},
    }


def samples(result):
    assert result.status == 0, result.err
    return [result.lines(f"train_data_step{step}") for step in range(1, STEPS + 1)]


def prompts(result):
    return sorted(sample["content"][0] for step in samples(result) for sample in step)


def go_back_to(step):
    for later in range(step + 1, STEPS + 1):
        shutil.rmtree(next(Path().glob(f"**/step_{later}")))


def test_with_unchanged_weights_it_trains_on_the_plain_runs_samples_and_validates_alike(command, recipe):
    settings = FROZEN, "grpo.val_period=2", "grpo.val_num_generations_per_prompt=2"
    plain, carried = command("grpo", recipe, *settings, OFF), command("grpo", recipe, *settings)
    theirs, ours = ([[own["token_ids"] for own in step] for step in samples(run)] for run in (plain, carried))
    assert sorted(chain(*ours)) == sorted(chain(*theirs)) and ours != theirs
    assert {len(step) for step in ours} == {8}
    assert carried.lines("val_data_step2") == plain.lines("val_data_step2")


def test_each_token_keeps_the_logprob_of_the_weights_that_drew_it(command, recipe, monkeypatch, tiny_model):
    versions, weights = [], MeshTrainer.weights

    def copying(trainer):
        if trainer.updates == len(versions):
            versions.append(model := tiny.plain(tiny_model("qwen3")))
            for bucket in trainer.tensors("export"):
                model.load_state_dict(bucket, strict=False)
        return weights(trainer)

    monkeypatch.setattr(MeshTrainer, "weights", copying)
    result, mixed = command("grpo", recipe), 0
    for trained, (step, logged) in enumerate(zip(samples(result), untimed(result), strict=True)):
        gaps = []
        for sample in step:
            start, ids = sample["token_loss_mask"].index(1), sample["token_ids"]
            expected = torch.tensor([plain_logprobs(model, ids[:start], ids[start:]) for model in versions])
            errors = (expected - torch.tensor(sample["generation_logprobs"][start:])).abs()
            drew = errors.argmin(0).tolist()
            assert errors.amin(0).max() < 2e-5
            assert drew == sorted(drew) and drew[0] == trained - sample["age"] and drew[-1] <= trained
            mixed, gaps = mixed + (drew[0] != drew[-1]), gaps + errors[trained].tolist()
        assert logged["train/logprob_drift"] == pytest.approx(sum(gaps) / len(gaps), abs=2e-5)
        assert logged["train/carried_share"] == sum(sample["age"] > 0 for sample in step) / 8
    assert mixed


def test_a_resume_gives_the_unbroken_run_and_with_other_settings_loses_no_prompt(command, recipe, monkeypatch):
    unbroken = command("grpo", recipe, *CHECKPOINTS)
    metrics, records, trained_on = untimed(unbroken), samples(unbroken), prompts(unbroken)
    assert metrics[1]["train/unfinished_samples"]
    go_back_to(2)
    resumed = command("grpo", recipe, *CHECKPOINTS)
    assert (untimed(resumed), samples(resumed)) == (metrics, records)

    # A failure in step 3 comes after its groups have been taken, and step 2 is saved only then.
    go_back_to(1)
    score, calls = EpisodeRunner.score, iter([True, False])

    def fails_the_second_time(*args):
        if not next(calls, True):
            raise RunError("the scorer is gone")
        return score(*args)

    monkeypatch.setattr(EpisodeRunner, "score", fails_the_second_time)
    assert command("grpo", recipe, *CHECKPOINTS, "checkpointing.save_period=9").status == 1
    resumed = command("grpo", recipe, *CHECKPOINTS)
    assert (untimed(resumed), samples(resumed)) == (metrics, records)

    for change in (OFF, "policy.generation.temperature=0.8"):
        go_back_to(2)
        changed = command("grpo", recipe, *CHECKPOINTS, change)
        assert prompts(changed) == trained_on
        assert untimed(changed)[2]["train/logprob_drift"] < 1e-5


@pytest.mark.nightly
def test_dynamic_sampling_carries_too_and_resumes(command, recipe):
    settings = *CHECKPOINTS, "grpo.use_dynamic_sampling=true", "policy.optimizer.kwargs.lr=1e-4"
    unbroken = command("grpo", recipe, *settings)
    metrics, records = untimed(unbroken), samples(unbroken)
    assert any(line["train/dynamic_sampling_num_gen_batches"] > 1 for line in metrics)
    assert any(sample["age"] for step in records for sample in step)
    assert len(set(prompts(unbroken))) == 4 * STEPS
    go_back_to(2)
    assert samples(command("grpo", recipe, *settings)) == records


def test_remax_decodes_the_prompts_that_are_trained_on(command, recipe, monkeypatch):
    decoded, greedy = [], Rollouts.greedy

    def recording(rollouts, step):
        rollout = greedy(rollouts, step)
        decoded.append([episode.messages[0]["content"] for episode in rollout.episodes])
        return rollout

    monkeypatch.setattr(Rollouts, "greedy", recording)
    steps = samples(command("grpo", recipe, "grpo.adv_estimator.name=remax"))
    assert decoded == [[sample["content"][0] for sample in step[::2]] for step in steps]
    assert any(sample["age"] for step in steps for sample in step)


@pytest.mark.nightly
def test_an_engine_on_its_own_workers_draws_what_a_colocated_one_does(command, recipe, monkeypatch):
    def drawn(*settings):
        return [
            [(own["token_ids"], own["age"]) for own in step] for step in samples(command("grpo", recipe, *settings))
        ]

    colocated, pools = drawn(), Cluster(LocalGroup("cpu"), LocalGroup("cpu"))
    monkeypatch.setattr("nemo_rl.run.launch.start_cluster", lambda *_: nullcontext(pools))
    apart = "policy.generation.colocated.enabled=false", "policy.generation.colocated.resources.gpus_per_node=1"
    assert drawn(*apart, "cluster.gpus_per_node=2") == colocated


@pytest.mark.nightly
def test_ppo_carries_samples(command, recipe):
    recipe["ppo"] = recipe.pop("grpo")
    steps = samples(command("ppo", recipe))
    assert {len(step) for step in steps} == {8} and any(sample["age"] for step in steps for sample in step)


@pytest.mark.nightly
def test_carried_samples_keep_their_images_also_after_a_resume(command, recipe, tiny_vlm, rows):  # noqa: F811
    recipe["policy"] |= {"model_name": tiny_vlm("gemma3"), "optimizer": {"kwargs": {"lr": 0}}}
    recipe["grpo"] |= {"num_prompts_per_step": 2, "max_num_epochs": -1}
    recipe["data"]["train"] = {"data_path": rows, "env_name": "mine"}
    unbroken = command("vlm_grpo", recipe, *CHECKPOINTS)
    metrics, records = untimed(unbroken), samples(unbroken)
    assert max(line["train/logprob_drift"] for line in metrics) < 1e-5  # the engine and the trainer saw the same
    carried = next(step for step, line in enumerate(metrics, 1) if line["train/unfinished_samples"])
    go_back_to(carried)
    assert samples(command("vlm_grpo", recipe, *CHECKPOINTS)) == records


@pytest.mark.nightly
def test_a_rehearsal_shrinks_the_budget(command, recipe):
    settings = "policy.generation.max_new_tokens=400", "grpo.partial_rollout.token_budget=100"
    result = command("grpo", recipe, "--rehearse", *settings)
    assert result.status == 0 and "grpo.partial_rollout.token_budget: 100 → 4" in result.out


@pytest.mark.nightly
def test_two_workers_with_stored_tokens_train_as_one_does_also_after_a_resume(command, recipe):
    alone = [[(own["token_ids"], own["age"]) for own in step] for step in samples(command("grpo", recipe))]
    settings = *CHECKPOINTS, "cluster.gpus_per_node=2", "cluster.rollout_workers=1"
    for _ in range(2):
        steps = samples(command("grpo", recipe, *settings))
        assert [[(own["token_ids"], own["age"]) for own in step] for step in steps] == alone
        go_back_to(2)


def test_bad_words_on_a_hosted_engine_are_refused(command, recipe):
    result = command("check", recipe, "policy.generation.backend=vllm", "policy.generation.bad_words=[ab]")
    assert result.status == 2 and "a carried sample has begun" in " ".join(result.err.split())
