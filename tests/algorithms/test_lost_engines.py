"""Runs whose generation workers and engines are killed or frozen, by their pids."""

import os
import re
import signal
import threading
import time
from collections import Counter

import psutil
import pytest

from nemo_rl.cluster.actors.session import connected
from nemo_rl.cluster.actors.supervisor import Supervisor
from nemo_rl.generation.generator import WorkerGenerator
from nemo_rl.generation.hosted.process import EngineProcess
from nemo_rl.rollouts.workers import RolloutWorkers
from nemo_rl.training.accumulation import GradientSum
from nemo_rl.training.trainer import MeshTrainer
from tests import tiny
from tests.algorithms.test_async import sampled_by, untimed
from tests.algorithms.test_engines import GENERATION, TP, apart, recipe
from tests.generation.test_contract import TUTORIAL

pytestmark = pytest.mark.nightly
engines = pytest.mark.engines
LONG = [f"{GENERATION}.max_new_tokens=200", f"{GENERATION}.ignore_eos=true", "policy.optimizer.kwargs.lr=1e-3"]


@pytest.fixture
def one_ray():
    with connected(None):
        yield


def engine_of(pid):
    """The process of the engine that a worker hosts. SGLang's work is done by a child of that."""
    family = {child: " ".join(child.cmdline()) for child in psutil.Process(pid).children(recursive=True)}
    return next(child.pid for word in ("scheduler", "EngineServer") for child in family if word in family[child])


def strike_workers(monkeypatch, plan, victim=lambda pid: pid):
    """Work through `plan`, whose entries each wait for the next call of a method on any group, and are then removed.

    An entry is (method,) or (method, a rank of the group that generates, signal, seconds into the call).
    `victim` maps that worker's pid to the one that gets the signal.
    """
    submit, generating = Supervisor._submit, []

    def struck(supervisor, method, args, what, limit):
        submit(supervisor, method, args, what, limit)
        generating.extend([supervisor] * what.endswith("_refit`"))
        if plan and what == f"`{plan[0][0]}`" and (strike := plan.pop(0)[1:]):
            rank, number, seconds = strike
            time.sleep(seconds)
            os.kill(victim(generating[0].workers[rank].pid), number)

    monkeypatch.setattr(Supervisor, "_submit", struck)
    return generating


@pytest.fixture
def replaced(caplog):
    """Gives the first line of each warning of a replacement in a run that has succeeded."""

    def causes(result):
        assert result.status == 0, result.err
        return [line.partition("\n")[0] for line in caplog.messages if "Replacing generation replica" in line]

    return causes


def test_killed_and_frozen_workers_leave_the_metrics_as_they_are(command, tiny_model, monkeypatch, replaced, one_ray):
    own = recipe(tiny_model(), "builtin")
    own["data"]["validation"] = own["data"]["train"]
    keys = [*apart(1, 2), *LONG, "grpo.val_period=2", "grpo.max_val_samples=4", "cluster.hang_timeout_s=20"]
    keys += ["env.mine.score_by_group=true", "cluster.rollout_workers=1"]
    expected = untimed(command("grpo", own, *keys))
    assert "validation/accuracy" in expected[1] and all(line["train/grad_norm"] > 0 for line in expected)

    plan = [
        ("advance", 1, signal.SIGKILL, 0.2),
        ("step",),
        ("step",),
        ("receive", 1, signal.SIGKILL, 0),
        ("advance", 0, signal.SIGSTOP, 0.2),  # in validation
    ]
    generating, killed, parts = strike_workers(monkeypatch, plan), threading.Event(), []
    generate, score, add = WorkerGenerator.generate, RolloutWorkers.score, GradientSum.add

    def then_kill(*args):
        """In the first step, a worker dies when it is idle, and before anything has fetched its samples."""
        generate(*args)
        if not killed.is_set():
            os.kill(generating[0].workers[0].pid, signal.SIGKILL)
            time.sleep(2)  # for Ray to notice
            killed.set()

    monkeypatch.setattr(WorkerGenerator, "generate", then_kill)
    monkeypatch.setattr(RolloutWorkers, "score", lambda *args: killed.wait(300) and score(*args))
    monkeypatch.setattr(GradientSum, "add", lambda *args, last: (parts.append(last), add(*args, last=last)))
    result = command("grpo", own, *keys)
    causes = replaced(result)
    assert not plan and len(causes) == 4 and parts == [False, True] * 3
    for cause, words in zip(causes, ["1 .* `advance`", "0 .* died", "1 .* died", "0 .* stopped"], strict=True):
        assert re.match(f"generation rank {words}", cause)
    assert untimed(result) == expected


def test_a_replacement_in_an_asynchronous_run_gets_whole_weights(command, tiny_model, monkeypatch, replaced, one_ray):
    """Under LoRA, it needs the base as well, which the other replica keeps."""
    models, weights = [], MeshTrainer.weights

    def recorded(trainer):
        models.append(model := tiny.plain(tiny_model()))
        for bucket in trainer.tensors("export"):
            model.load_state_dict(bucket, strict=False)
        return weights(trainer)

    monkeypatch.setattr(MeshTrainer, "weights", recorded)
    strike_workers(monkeypatch, plan := [("step",), ("forward_backward", 1, signal.SIGKILL, 0)])
    keys = [*apart(1, 2), *LONG, f"{GENERATION}.temperature=1", "grpo.max_num_steps=4", "grpo.async_grpo.enabled=true"]
    keys += ["loss_fn.use_importance_sampling_correction=true", "policy.dtensor_cfg.lora_cfg.enabled=true"]
    result = command("grpo", recipe(tiny_model(), "builtin"), *keys)
    assert len(replaced(result)) == 1 and not plan
    for step in range(1, 5):
        found = [
            [version for version, model in enumerate(models) if sampled_by(model, sample)]
            for sample in result.lines(f"train_data_step{step}")
        ]
        assert all(own in ([max(step - 2, 0)], [step - 1]) for own in found)


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        pytest.param(TUTORIAL, signal.SIGKILL, id="tutorial"),
        *(pytest.param(name, how, marks=engines) for name in TP for how in (signal.SIGKILL, signal.SIGSTOP)),
    ],
)
def test_a_lost_engine_of_a_single_worker_leaves_the_metrics(command, tiny_model, monkeypatch, replaced, backend, how):
    own, keys = recipe(tiny_model(), backend), [*LONG, f"{GENERATION}.max_new_tokens=40", "cluster.hang_timeout_s=30"]
    expected = untimed(command("grpo", own, *keys))
    calls, call = Counter(), EngineProcess.call

    def struck(process, method, *args, limit):
        calls[method] += 1
        if method == "advance" and calls["end_refit"] == 2:
            threading.Timer(0.05, os.kill, [engine_of(os.getpid()), how]).start()
            calls["end_refit"] += 1
        if backend == TUTORIAL and (method, calls[method]) in (("load", 3), ("sleep", 1)):
            os.kill(engine_of(os.getpid()), how)
        return call(process, method, *args, limit=limit)

    monkeypatch.setattr(EngineProcess, "call", struck)
    result = command("grpo", own, *keys)
    causes = replaced(result)
    assert len(causes) == (3 if backend == TUTORIAL else 1) and any("`advance`" in cause for cause in causes)
    assert untimed(result) == expected


@pytest.mark.parametrize(
    ("backend", "layout", "victim"),
    [
        pytest.param(TUTORIAL, ["cluster.gpus_per_node=2"], engine_of, id="colocated engine"),
        pytest.param("vllm", [*apart(1, 2), f"{TP['vllm']}=2"], lambda pid: pid, marks=engines, id="half a replica"),
    ],
)
def test_a_hosted_engine_on_ray_is_replaced(
    command, tiny_model, monkeypatch, replaced, one_ray, backend, layout, victim
):
    strike_workers(monkeypatch, plan := [("step",), ("receive", 1, signal.SIGKILL, 0)], victim)
    result = command("grpo", recipe(tiny_model(), backend), *layout)
    assert len(replaced(result)) == 1 and not plan
    metrics = result.lines("metrics")
    assert max(line["train/token_mult_prob_error"] for line in metrics) < 1.001
    assert metrics[-1]["train/kl_penalty"] > 0.1  # an engine that kept any old weight would be far out


def test_a_colocated_worker_is_not_replaced(command, tiny_model, monkeypatch, caplog, one_ray):
    strike_workers(monkeypatch, [("advance", 1, signal.SIGKILL, 0.2)])
    result = command("grpo", recipe(tiny_model(), "builtin"), "cluster.gpus_per_node=2", *LONG)
    assert result.status == 1 and "training rank 1" in result.err and "Replacing" not in caplog.text
