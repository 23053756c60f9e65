"""Asynchronous GRPO. The two pools are two groups inside this process, except in one test on Ray."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import RunError
from nemo_rl.rollouts.episodes import TRAINING
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.training.trainer import MeshTrainer
from tests import tiny
from tests.algorithms import rewards
from tests.generation.harness import BucketWeights, plain_logprobs

AGE = "grpo.async_grpo.max_trajectory_age_steps"
CHECKPOINTS = ["checkpointing.enabled=true", "checkpointing.save_period=1", "checkpointing.keep_top_k=null"]


@pytest.fixture
def recipe(tiny_model):
    return {
        "grpo": {
            "num_prompts_per_step": 2,
            "num_generations_per_prompt": 8,
            "max_num_steps": 5,
            "async_grpo": {"enabled": True},
        },
        "loss_fn": {"use_importance_sampling_correction": True},
        "policy": {
            "model_name": tiny_model("qwen3"),
            "optimizer": {"kwargs": {"lr": 3e-3}},
            "generation": {"max_new_tokens": 4, "colocated": {"enabled": False, "resources": {"gpus_per_node": 1}}},
        },
        "data": {"train": {"dataset_name": "arithmetic", "env_name": "mine"}},
        "env": {"mine": {"reward_function": f"{rewards.__file__}:letters"}},
        "cluster": {"device": "cpu", "gpus_per_node": 2},
    }


@pytest.fixture
def versions(monkeypatch, tiny_model):
    """Runs both pools here, and collects the model as it was after each number of steps."""
    models = []

    def weights(trainer):
        models.append(model := tiny.plain(tiny_model("qwen3")))
        for bucket in trainer.tensors("export"):
            model.load_state_dict(bucket, strict=False)
        return BucketWeights(model)

    pools = Cluster(LocalGroup("cpu"), LocalGroup("cpu"))
    monkeypatch.setattr("nemo_rl.run.launch.start_cluster", lambda *_: nullcontext(pools))
    monkeypatch.setattr(MeshTrainer, "weights", weights)
    return models


def untimed(result):
    assert result.status == 0, result.err
    return [{name: v for name, v in line.items() if not name.startswith("timing")} for line in result.lines("metrics")]


def sampled_by(model, sample):
    start = sample["token_loss_mask"].index(1)
    expected = plain_logprobs(model, sample["token_ids"][:start], sample["token_ids"][start:])
    return torch.allclose(torch.tensor(expected), torch.tensor(sample["generation_logprobs"][start:]), atol=2e-5)


@pytest.mark.parametrize("bound", [1, 2])
def test_each_step_trains_on_samples_of_exactly_the_weights_that_the_bound_allows(command, recipe, versions, bound):
    result = command("grpo", recipe, f"{AGE}={bound}")
    assert [line["train/avg_trajectory_age"] for line in untimed(result)] == [min(n, bound) for n in range(5)]
    for step in range(1, 6):
        for sample in result.lines(f"train_data_step{step}"):
            found = [version for version, model in enumerate(versions) if sampled_by(model, sample)]
            assert found == [max(0, step - 1 - bound)] == [step - 1 - sample["age"]]


def test_with_updates_in_flight_no_token_is_from_weights_older_than_the_bound(command, recipe, versions):
    result = command("grpo", recipe, "grpo.async_grpo.in_flight_weight_updates=true")
    assert result.status == 0
    for step in range(1, 6):
        for sample in result.lines(f"train_data_step{step}"):
            end = sample["token_loss_mask"].index(1) + 1  # later tokens can only be newer
            first = {name: sample[name][:end] for name in ("token_ids", "token_loss_mask", "generation_logprobs")}
            assert any(sampled_by(model, first) for model in versions[max(0, step - 2) : step])


def test_at_bound_0_it_is_the_synchronous_run(command, recipe, versions):
    synchronous = untimed(command("grpo", recipe, "grpo.async_grpo.enabled=false"))
    assert untimed(command("grpo", recipe, f"{AGE}=0")) == synchronous
    assert untimed(command("grpo", recipe, f"{AGE}=1"))[1:] != synchronous[1:]


def test_a_resumed_run_is_the_unbroken_one_and_a_lower_bound_holds_at_once(command, recipe, versions, tmp_path):
    unbroken = untimed(command("grpo", recipe, f"{AGE}=2", *CHECKPOINTS))
    for bound, expected in [(2, unbroken), (0, None)]:
        for step in (3, 4, 5):
            shutil.rmtree(next(tmp_path.glob(f"**/step_{step}")))
        resumed = untimed(command("grpo", recipe, f"{AGE}={bound}", *CHECKPOINTS))
        assert [line["train/avg_trajectory_age"] for line in resumed] == [0, 1, bound, bound, bound]
        assert expected is None or resumed == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in expected]


def test_stored_rollouts_are_not_trained_on_under_another_temperature(command, recipe, versions):
    command("grpo", recipe, *CHECKPOINTS, "grpo.max_num_steps=3")
    shutil.rmtree(next(Path().glob("**/step_3")))
    resumed = untimed(
        command("grpo", recipe, *CHECKPOINTS, "grpo.max_num_steps=3", "policy.generation.temperature=0.3")
    )
    assert resumed[-1]["train/avg_trajectory_age"] == 0 and resumed[-1]["train/logprob_drift"] < 1e-5


def test_a_failure_in_a_later_steps_rollout_ends_the_run_after_this_steps_checkpoint(
    command, recipe, versions, monkeypatch
):
    sample = Rollouts._sample

    def fails_at_2(self, *work):
        if work[-1] == (TRAINING, 2):
            raise RunError("the engine is gone")
        return sample(self, *work)

    monkeypatch.setattr(Rollouts, "_sample", fails_at_2)
    result = command("grpo", recipe, *CHECKPOINTS)
    assert result.status == 1 and "the engine is gone" in result.err
    assert [folder.name for folder in Path().glob("**/step_?")] == ["step_1"]


def test_a_sampler_that_drifts_from_the_trainer_ends_the_run(command, recipe, versions, monkeypatch, tiny_model):
    monkeypatch.setattr(MeshTrainer, "weights", lambda _: BucketWeights(tiny.plain(tiny_model("qwen3", seed=1))))
    result = command("grpo", recipe, *CHECKPOINTS)
    assert result.status == 1 and "policy.generation.max_logprob_drift=0.25" in result.err
    assert command("grpo", recipe, "policy.generation.max_logprob_drift=null").status == 0


def test_what_it_needs_is_named_with_overrides_that_work(command, recipe):
    plain = ["cluster.gpus_per_node=1", "policy.generation.colocated.enabled=true", "~loss_fn"]
    result = command("check", recipe, *plain)
    fixes = [word for word in " ".join(result.err.split()).split() if "=" in word and "async_grpo" not in word]
    assert result.status == 2 and len(fixes) == 4
    assert command("check", recipe, *plain, *fixes).status == 0


@pytest.mark.nightly
def test_on_ray_it_gives_what_it_gives_in_one_process(command, recipe, request):
    on_ray = untimed(command("grpo", recipe))
    request.getfixturevalue("versions")
    assert on_ray == [pytest.approx(line, rel=1e-3, abs=1e-6) for line in untimed(command("grpo", recipe))]
