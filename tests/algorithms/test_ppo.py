"""PPO's warm-up of the critic, and asynchronous PPO. The two pools are two groups inside this process."""

import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl.rollouts.schedule import Rollouts
from tests import tiny
from tests.algorithms import test_async
from tests.algorithms.test_async import CHECKPOINTS, sampled_by, untimed
from tests.algorithms.test_relatives import recipe
from tests.checkpoints.runs import tensors_in
from tests.generation.harness import plain_logprobs

versions = test_async.versions
START, LEAD = "ppo.policy_training_start_step", "ppo.async_ppo.warmup_generation_lead_steps"
HALVING = "policy.scheduler={name: torch.optim.lr_scheduler.ExponentialLR, kwargs: {gamma: 0.5}}"
SMALL = ["ppo.num_generations_per_prompt=4", "policy.optimizer.kwargs.lr=3e-3"]
APART = ["policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}", "cluster.gpus_per_node=2"]
ASYNC = ["ppo.async_ppo.enabled=true", "loss_fn.use_importance_sampling_correction=true", *APART]


@pytest.fixture
def ppo(command, tiny_model):
    return lambda *overrides, steps=4: command("ppo", recipe(tiny_model("qwen3"), "ppo", steps), *SMALL, *overrides)


def saved(step, model="policy"):
    return tensors_in(f"results/checkpoints/step_{step}/{model}/weights")


def keep_checkpoints_up_to(step):
    for folder in Path("results/checkpoints").glob("step_*"):
        if int(folder.name[5:]) > step:
            shutil.rmtree(folder)


def test_the_critic_trains_alone_and_then_the_policys_schedule_starts_also_after_a_resume(ppo, tiny_model):
    overrides = f"{START}=2", HALVING, "loss_fn.reference_policy_kl_penalty=0.1", *CHECKPOINTS
    lines = untimed(result := ppo(*overrides))
    assert [line.get("train/lr") for line in lines] == [None, None, 3e-3, 1.5e-3]
    assert [line["train/critic/lr"] for line in lines] == [3e-3, 1.5e-3, 7.5e-4, 3.75e-4]
    assert ["train/loss" in line for line in lines] == [False, False, True, True] and "no token" not in result.out
    start = tiny.plain(tiny_model("qwen3")).state_dict()
    assert [all(map(torch.equal, saved(n).values(), map(start.get, saved(n)))) for n in (2, 3)] == [True, False]
    assert not torch.equal(saved(1, "value")["score.weight"], saved(2, "value")["score.weight"])
    for step in (3, 1):
        keep_checkpoints_up_to(step)
        assert untimed(ppo(*overrides)) == lines


def test_the_warm_up_is_what_the_critic_learns_beside_a_policy_that_stands_still(ppo):
    shared = "loss_fn={reference_policy_kl_penalty: 0.1, use_kl_in_reward: true}", "value.optimizer.kwargs.lr=1e-2"
    warm_up, still = (ppo(*shared, own, steps=2) for own in (f"{START}=9", "policy.optimizer.kwargs.lr=0"))
    assert "the policy is not trained" in warm_up.out and "the policy is not trained" not in still.out
    assert all(ours.items() < theirs.items() for ours, theirs in zip(untimed(warm_up), untimed(still), strict=True))


def test_a_warm_up_on_no_token_is_an_error(ppo):
    result = ppo(f"{START}=9", "ppo.overlong_filtering=true", "policy.generation.ignore_eos=true", steps=1)
    assert result.status == 1 and "every sample was cut off" in result.err


@pytest.mark.parametrize(
    ("overrides", "started", "ages"),
    [
        pytest.param([], [2, 3, 4, 5, 6, 6], [0, 1, 1, 1, 1, 1], marks=pytest.mark.nightly),
        ([f"{START}=3", f"{LEAD}=3"], [4, 5, 5, 5, 6, 6], [0, 0, 0, 0, 1, 1]),
    ],
)
def test_samples_are_never_older_than_the_bound_in_updates_of_the_policy_and_resume(
    ppo, versions, monkeypatch, overrides, started, ages
):
    start, furthest = Rollouts._start, {}

    def noted(self, prompts, step, version):
        furthest.update(dict.fromkeys(range(version + 1, 7), step))
        return start(self, prompts, step, version)

    monkeypatch.setattr(Rollouts, "_start", noted)
    lines = untimed(result := ppo(*ASYNC, *CHECKPOINTS, *overrides, steps=6))
    assert [*furthest.values()] == started and [line["train/avg_trajectory_age"] for line in lines] == ages
    updates = [max(0, step - 3 * bool(overrides)) for step in range(7)]
    assert len(versions) == 1 + updates[-1]  # the warm-up makes no refit
    for step, age in enumerate(ages):
        for sample in result.lines(f"train_data_step{step + 1}"):
            assert [n for n, model in enumerate(versions) if sampled_by(model, sample)] == [updates[step] - age]
    keep_checkpoints_up_to(2)
    resumed = untimed(ppo(*ASYNC, *CHECKPOINTS, *overrides, steps=6))
    assert resumed == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in lines]


def test_a_stale_token_is_weighted_by_the_policys_probability_over_the_samplers(ppo, versions, monkeypatch):
    monkeypatch.setattr("nemo_rl.algorithms.ppo.gae_targets", lambda batch, rewards, *_: (batch.mask * 1.0, rewards))
    result, weights = ppo(*ASYNC, steps=2), []
    for sample in result.lines("train_data_step2"):
        ids, start = sample["token_ids"], sample["token_loss_mask"].index(1)
        old, new = (torch.tensor(plain_logprobs(model, ids[:start], ids[start:])) for model in versions[:2])
        weights += (new - old).exp().tolist()
    loss = untimed(result)[1]["train/loss"]  # with every advantage at 1, it would be -1 without the weights
    assert loss == pytest.approx(-sum(weights) / len(weights), abs=1e-5) and abs(loss + 1) > 1e-3


def test_what_asynchronous_ppo_needs_is_named_by_its_own_keys(command, tiny_model):
    def check(*overrides):
        return " ".join(command("check", recipe(tiny_model("qwen3"), "ppo"), *overrides).err.split())

    refused = check("ppo.async_ppo.enabled=true", f"{LEAD}=2")
    assert refused.count("ppo.async_ppo.enabled=true") == 2 and f"{LEAD}=null" in refused and "grpo" not in refused
    assert "use 3 or more" in check(*ASYNC, f"{LEAD}=2", f"{START}=1", "ppo.async_ppo.max_trajectory_age_steps=3")


def test_a_value_model_in_another_layout_on_megatron_is_refused_with_an_override(command, tiny_model):
    def check(*overrides):
        sizes = "policy.megatron_cfg={enabled: true, context_parallel_size: 2}", "value.megatron_cfg.enabled=true"
        return command("check", recipe(tiny_model("qwen3"), "ppo"), "cluster.gpus_per_node=2", *sizes, *overrides)

    fix = "value.megatron_cfg.context_parallel_size=2"
    assert check().err.split()[-3:] == ["override", "with", fix] and check(fix).status == 0
