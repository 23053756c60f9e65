"""Rollout workers in each kind of run. They and the two pools are inside this process, except in the tests on Ray."""

import os
import shutil
import signal
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import ray

from nemo_rl.cluster.actors import cpu_worker
from nemo_rl.cluster.interface import Cluster, WorkerError
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.environments.arithmetic import ArithmeticScorer
from nemo_rl.environments.tally import FailureTally, note
from nemo_rl.generation.interface import Completion
from nemo_rl.rollouts import workers
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.rollouts.scoring import Replies
from tests.algorithms import rewards
from tests.algorithms.test_async import CHECKPOINTS, untimed
from tests.algorithms.test_distillation import on_policy
from tests.algorithms.test_streaming import APART, outcome, recipe  # noqa: F401
from tests.algorithms.test_vision import rows  # noqa: F401
from tests.rollouts.test_multi_turn import TOKENIZER, policy, prompt

ONE = "cluster.rollout_workers=1"
CORRECTED = "loss_fn.use_importance_sampling_correction=true"


class InProcess:
    """A `CPUWorker`. Its handles hold their values themselves."""

    def __init__(self, name=""):
        self.close = lambda: None

    def create(self, factory, *args):
        self.object = factory(*args)

    def call(self, method, *args):
        return getattr(self.object, method)(*args)


@pytest.fixture
def in_process(monkeypatch):
    pools = Cluster(LocalGroup("cpu"), LocalGroup("cpu"), InProcess)
    for module in ("run.launch", "checks.rehearse"):
        monkeypatch.setattr(f"nemo_rl.{module}.start_cluster", lambda *_: nullcontext(pools))
    monkeypatch.setattr(workers.torch, "set_num_threads", lambda _: None)


def test_distillation_trains_and_validates_alike(command, tiny_model, in_process):
    settings = on_policy(tiny_model(), tiny_model(seed=1))
    expected = outcome(command("distillation", settings, *APART))
    assert outcome(command("distillation", settings, *APART, ONE)) == expected
    assert expected[0][-1]["validation/loss"] > 0


def test_asynchronous_ppo_trains_alike_also_after_a_resume(command, recipe, in_process, monkeypatch):  # noqa: F811
    start = Rollouts._start

    def alone(*args, **keys):  # Rollouts that share the engine are batched by timing, and round accordingly.
        (pending := start(*args, **keys)).sampled.result()
        return pending

    monkeypatch.setattr(Rollouts, "_start", alone)
    recipe["ppo"] = recipe.pop("grpo") | {"async_ppo": {"enabled": True}}
    expected = outcome(command("ppo", recipe, *APART, CORRECTED))
    for _ in range(2):
        assert outcome(command("ppo", recipe, *APART, CORRECTED, ONE, *CHECKPOINTS)) == expected
        shutil.rmtree("results/checkpoints/step_2")


@pytest.mark.nightly
def test_a_rehearsal_has_one(command, recipe, in_process):  # noqa: F811
    result = command("grpo", recipe, "--rehearse", *APART, "cluster.rollout_workers=8")
    assert result.status == 0 and "cluster.rollout_workers: 8 → 1" in result.out


@pytest.mark.nightly
def test_a_rewards_error_in_a_streamed_step_is_the_runs_error(command, recipe, in_process):  # noqa: F811
    result = command("grpo", recipe, *APART, ONE, f"env.mine.reward_function={rewards.__file__}:raises")
    assert result.status == 2 and "ZeroDivisionError" in result.err and "Traceback" not in result.err


def test_the_failures_of_rollouts_that_overlap_are_judged_apart(monkeypatch, in_process):
    reviewed = []

    def score(_, episodes):
        note(reviewed.append, [episode.reply for episode in episodes])
        return [None] * len(episodes)

    monkeypatch.setattr(ArithmeticScorer, "score", score)
    first, second = FailureTally(), FailureTally()
    settings = SimpleNamespace(policy=policy(), env={}, loop=SimpleNamespace(num_generations_per_prompt=1))
    with workers.RolloutWorkers([InProcess()], settings, {"arithmetic"}, TOKENIZER) as scorer:
        for tally, reply in ((first, "1"), (second, "2"), (first, "3")):
            ids = TOKENIZER.encode(reply, add_special_tokens=False)
            scorer.score([Replies(prompt(env="arithmetic"), [Completion(ids, [0.0] * len(ids), "stop")])], tally)
        first.conclude()
        second.conclude()
    assert reviewed == [["1", "3"], ["2"]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], 8),
        (["env.code.sandbox={backend: sandbox_fusion, url: 'http://localhost:1'}"], 1),
        (["env.code.score_by_group=false"], 1),
        (["policy.max_total_sequence_length=512"], 0),
    ],
)
def test_the_default_number_multiplies_no_load_on_a_server(monkeypatch, overrides, expected):
    monkeypatch.setattr(workers, "usable_cpus", lambda: 128)
    large = ["grpo.num_prompts_per_step=64", "grpo.num_generations_per_prompt=16"]
    large += ["policy.max_total_sequence_length=4096", *overrides]
    loaded = load_recipe("quickstart", large, GRPORecipe)
    assert workers.wanted_workers(loaded.recipe, {"code"}) == expected


@pytest.mark.nightly
def test_a_killed_one_costs_an_asynchronous_run_no_step(command, recipe, monkeypatch, tiny_vlm, rows):  # noqa: F811
    recipe["policy"] |= {"model_name": tiny_vlm("gemma3")}
    recipe["grpo"] |= {"max_num_steps": 3, "max_num_epochs": -1, "async_grpo": {"enabled": True}}
    recipe["data"]["train"] = {"data_path": rows, "env_name": "mine"}
    recipe["env"]["mine"]["reward_function"] = f"{rewards.__file__}:chatty"
    collect, taken, printed = Rollouts.collect, [], []

    def killing(rollouts, step, **keys):
        taken.append(step.number)
        if taken == [1, 2]:  # its rollout has been scored, and lies in the object store
            stored = rollouts._pending[2].scored.result()
            rollouts._runner.workers._writes[0].result()
            (worker,) = rollouts._runner.workers._workers
            os.kill(ray.get(worker._actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
            with pytest.raises(WorkerError, match="the worker that made them has died") as lost:
                for _ in range(600):  # Ray frees a dead worker's objects after a while
                    stored.fetched()
                    time.sleep(0.1)
            raise lost.value
        return collect(rollouts, step, **keys)

    monkeypatch.setattr(Rollouts, "collect", killing)
    monkeypatch.setattr(
        cpu_worker, "os", SimpleNamespace(environ=os.environ, write=lambda _, text: printed.append(text))
    )
    restarting = "checkpointing.enabled=true", "checkpointing.max_restarts=1", "checkpointing.save_period=9"
    lines = untimed(result := command("vlm_grpo", recipe, *APART, CORRECTED, ONE, *restarting))
    assert taken == [1, 2, 2, 3]
    assert [line["train/avg_trajectory_age"] for line in lines] == [0, 0, 1]
    assert max(line["train/logprob_drift"] for line in lines[:2]) < 1e-5  # the trainer has had the engine's images
    assert [len(result.lines(f"train_data_step{step}")) for step in (1, 2, 3)] == [16] * 3
    assert set(b"".join(printed).splitlines()) == {b"scoring 4 replies"}
