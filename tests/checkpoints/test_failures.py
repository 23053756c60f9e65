"""A run that fails keeps the steps that it had finished, and one that trains nothing does not succeed."""

import json
import math

import pytest

from nemo_rl.errors import RunError
from nemo_rl.generation.generator import WorkerGenerator
from nemo_rl.rollouts import scoring
from nemo_rl.run.logs import RunLog
from nemo_rl.training.trainer import MeshTrainer
from nemo_rl.training.worker import TrainingWorker
from tests.checkpoints.runs import REWARD, differences

RARELY = "checkpointing.save_period=100"
NO_VALIDATION = "grpo.val_period=0", "grpo.val_at_start=false", "grpo.val_at_end=false"
FLAKY = f"""
import os
{REWARD}
calls = []
def flaky(completion_ids):
    calls.append(1)
    if len(calls) == 2 and os.path.exists("down"):
        os.remove("down")
        raise ConnectionError("the judge is down")
    return varied(completion_ids)
"""


def fail(monkeypatch, owner, method, call):
    """Have a method raise at its `call`-th call."""
    original, calls = getattr(owner, method), []

    def failing(*args, **options):
        calls.append(1)
        if len(calls) == call:
            raise RunError("it broke")
        return original(*args, **options)

    monkeypatch.setattr(owner, method, failing)


def test_a_failed_reward_or_engine_saves_the_last_step_and_the_resume_equals_the_unbroken_run(
    new_run, monkeypatch, capsys
):
    whole, broken = (new_run("grpo", name, steps=3) for name in ("whole", "broken"))
    keys = [RARELY, *NO_VALIDATION, "env.varied.reward_function=reward.py:flaky"]
    for run in (whole, broken):
        (run.folder / "reward.py").write_text(FLAKY)
    (broken.folder / "down").touch()
    assert whole(*keys) == 0
    assert broken(*keys) == 2 and broken.saved() == [1] and "the judge is down" in capsys.readouterr().err
    fail(monkeypatch, WorkerGenerator, "generate", 2)
    assert broken(*keys) == 1 and broken.saved() == [1, 2]
    assert broken(*keys) == 0
    assert differences(broken.outcome(), whole.outcome()) == []


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (MeshTrainer, "evaluate", 3, [4]),  # the validation of step 4
        (MeshTrainer, "evaluate", 4, [6]),  # and that of the last step
        (RunLog, "metrics", 2, [1]),
        (TrainingWorker, "forward_backward", 5, [2]),  # in step 3, after two validations
        (TrainingWorker, "step_scheduler", 3, []),  # the weights have moved on, and the step has not ended
    ],
)
def test_a_failure_saves_a_whole_step_or_none(run, unbroken, monkeypatch, capsys, owner, method, call, saved):
    fail(monkeypatch, owner, method, call)
    assert run(RARELY) == 1 and "it broke" in capsys.readouterr().err
    assert run.saved() == saved and run.metrics()[-1]["step"] == (saved or [2])[0]
    assert run(RARELY) == 0
    assert differences(run.outcome(), unbroken) == []
    info = json.loads((run.checkpoints / "step_6/training_info.json").read_text())
    assert "validation/val_loss" in info["metrics"] and "unlogged" not in info


@pytest.mark.parametrize(
    ("keys", "call"),
    [([], 4), (["grpo.adv_estimator.name=safe_rlhf", "env.cost.reward_function=reward.py:varied"], 3)],
    ids=["between two updates of a step", "after the multiplier's update"],
)
def test_a_step_that_is_half_taken_is_not_saved(new_run, monkeypatch, capsys, keys, call):
    run = new_run("grpo")
    fail(monkeypatch, TrainingWorker, "forward_backward", call)
    assert run(RARELY, *NO_VALIDATION, *keys) == 1 and run.saved() == []
    assert "Step 1 cannot be saved" in capsys.readouterr().out


def test_a_save_that_fails_too_leaves_the_first_error(run, monkeypatch, capsys):
    fail(monkeypatch, MeshTrainer, "save", 1)
    monkeypatch.setattr(MeshTrainer, "evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(RARELY, "sft.val_at_start=false")
    assert "Step 2 could not be saved after the failure" in capsys.readouterr().out
    assert [path.name for path in run.checkpoints.iterdir()] == [".lock"]


@pytest.fixture
def scored(new_run, monkeypatch):
    """`scored(rewards, ...)` runs GRPO, and gives all samples of each of its steps the next of `rewards`."""
    run, real = new_run("grpo"), scoring.reward_columns

    def start(rewards, *keys, steps):
        rewards = iter(rewards)
        monkeypatch.setattr(
            scoring, "reward_columns", lambda own: {"rewards": real(own)["rewards"].fill_(next(rewards))}
        )
        return run(*NO_VALIDATION, "loss_fn.reference_policy_kl_penalty=0", *keys, steps=steps), run.saved()

    return start


def test_five_steps_in_a_row_without_a_score_end_the_run_also_across_a_resume(scored, capsys):
    assert scored([math.nan, 0, 0, *[math.nan] * 3], steps=6) == (0, [4, 6])
    assert scored([math.nan] * 2, RARELY, steps=20) == (1, [6, 8])
    assert "in the last 5 step(s), because no sample could be scored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reward", "keys", "cause"),
    [
        (math.nan, [], "no sample could be scored"),
        (1, ["grpo.overlong_filtering=true", "policy.generation.ignore_eos=true"], "every sample was cut off"),
    ],
)
def test_a_short_run_that_never_trained_fails_and_leaves_nothing_to_resume(scored, capsys, reward, keys, cause):
    assert scored([reward] * 3, *keys, steps=3) == (1, [])
    assert cause in capsys.readouterr().err


def test_equal_rewards_are_no_failure_even_if_dynamic_sampling_keeps_no_group(scored):
    dynamic = "grpo.use_dynamic_sampling=true", "grpo.dynamic_sampling_max_gen_batches=1"
    assert scored([0] * 5, *dynamic, steps=5)[0] == 0


def test_a_short_run_whose_every_update_was_skipped_fails(run, monkeypatch, capsys):
    monkeypatch.setattr(TrainingWorker, "step", lambda self: (math.nan, 1e-3))
    assert run("policy.scheduler=null", steps=2) == 1
    assert "because the gradient was not finite" in capsys.readouterr().err
