"""What the host does around any engine, shown on the tutorial's."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from nemo_rl.cluster import transfer
from nemo_rl.cluster.interface import Rank, WorkerError
from nemo_rl.cluster.link import LinkError
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation import registry
from nemo_rl.generation.hosted.names import PublishedNames
from nemo_rl.generation.hosted.plan import EngineContext, EnginePlan
from nemo_rl.generation.hosted.process import EngineProcess
from nemo_rl.generation.hosted.staging import StagingBuffer
from nemo_rl.generation.hosted.worker import HostedEngineWorker, HostingConfig
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import files
from nemo_rl.models.loading import load_config, skeleton
from tests import tiny
from tests.cluster.probes import eventually, living
from tests.generation.harness import BucketWeights

FAULTY = Path(__file__).with_name("faulty_engines.py")


def setting(folder, device="cpu", pool=(1, 4), **generation):
    policy = PolicyConfig.model_validate({"model_name": folder, "generation": generation})
    return EngineContext(policy, load_config(policy), device, ResourcePool(*pool))


def started(folder, name, **cluster):
    policy = setting(folder, backend=f"{FAULTY}:{name}").policy
    engine = registry.build_generator(policy, LocalGroup("cpu"), tiny.tokenizer(), ClusterConfig(**cluster))
    engine.load_weights(BucketWeights(tiny.plain(folder)))
    return engine


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Crashes", r"(?s)Crashes died of SIGSEGV in `advance`.*illegal memory access"),
        ("Raises", r"(?s)Raises failed in `advance`.*faulty_engines.py.*MemoryError: no free blocks"),
        ("Hangs", r"Hangs hangs: no answer to `advance` in 2 s \(cluster.hang_timeout_s\)"),
    ],
)
def test_an_engine_that_fails_mid_rollout_gives_its_own_error_to_every_caller(tiny_model, name, message):
    before = set(psutil.Process().children(recursive=True))
    engine, errors = started(tiny_model(), name, hang_timeout_s=2, max_engine_restarts=0), []

    def ask():
        with pytest.raises(WorkerError, match=message) as caught:
            engine.generate([Request([1], range(2), 50)], Sampling())
        errors.append(caught)

    (other := threading.Thread(target=ask)).start()
    ask()
    other.join()
    assert len(errors) == 2
    assert living(set(psutil.Process().children(recursive=True)) - before) == []


@pytest.mark.parametrize("arrived", [(1, 2), (2, 2), (3, 2), (3, 3)])
def test_the_workers_of_a_replica_leave_a_refit_together_wherever_it_is_cut(tiny_model, monkeypatch, arrived):
    """Of three buckets, each worker gets so many. The replica's collective is a barrier between two threads."""
    own, barrier, shared = setting(tiny_model()), threading.Barrier(2, timeout=5), [None, None]
    hosting = HostingConfig(
        EnginePlan("e", "e", size=2), None, own.policy, own.config, ClusterConfig(), 9, False, False
    )
    stop = StopRule(own.policy, own.config, tiny.tokenizer())
    workers = [HostedEngineWorker(Rank(index, 2, torch.device("cpu")), hosting, stop) for index in range(2)]

    def all_gather(worker, value):
        shared[worker._replica_rank] = value
        barrier.wait()
        return (list(shared), barrier.wait())[0]

    def receive(count, rank, load):
        """Like the real one, it goes on after a failed load, and reports a cut link first."""
        loading = None
        with ThreadPoolExecutor(1) as loader:
            for _ in range(count):
                loading = loading if loading and loading.exception() else loader.submit(load, {})
        if count < 3:
            raise LinkError("cut")
        loading.result()

    monkeypatch.setattr(transfer, "receive", receive)
    monkeypatch.setattr(HostedEngineWorker, "_gather_in_replica", all_gather)
    monkeypatch.setattr(HostedEngineWorker, "_stage", lambda *_: "staged")
    for worker in workers:
        worker.begin_refit()
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(worker.receive, count) for worker, count in zip(workers, arrived, strict=True)]
    errors = [call.exception() for call in calls]
    assert not barrier.broken
    assert errors == [None, None] if min(arrived) == 3 else all("cut" in str(error) for error in errors)


def test_an_engine_ends_with_a_worker_that_is_killed():
    script = "import time; from nemo_rl.generation.hosted.process import EngineProcess as P; "
    script += "p = P('x', None, {}); print(p.child.popen.pid, flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as worker:
        engine = psutil.Process(int(worker.stdout.readline()))
        os.kill(worker.pid, signal.SIGKILL)
    assert eventually(lambda: not living([engine]))


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        ({"backend": "trtllm"}, "needs an NVIDIA GPU.*override with policy.generation.backend=builtin"),
        ({"backend": "trtllm", "temperature": 0.7}, "override with policy.generation.temperature=1 or"),
        (
            {
                "backend": "vllm",
                "vllm_cfg": {"pipeline_parallel_size": 2, "distributed_executor_backend": "external_launcher"},
            },
            "no pipeline parallelism in SPMD mode",
        ),
        ({"backend": "vllm", "val_temperature": 3}, "val_temperature=3 is more than vLLM takes"),
        ({"backend": "sglang", "top_k": 5}, "before that filter; override with policy.generation.top_k=null"),
        ({"backend": "sglang", "val_top_p": 0.5}, "override with policy.generation.val_top_p=1.0"),
        ({"backend": "sglang", "sglang_cfg": {"ep_size": 2}}, "ep_size=2 must divide tp_size=1"),
        ({"backend": "vllm", "vllm_cfg": {"pipeline_parallel_size": 3}}, "takes 3 workers.*not divide the 4"),
        ({"backend": "vllm", "vllm_cfg": {"tensor_parallel_size": 8}}, "does not divide the model's 4 attention heads"),
        ({"backend": "sglang", "bad_words": ["<image>"]}, "bad_words=.*<image>.*not passed to SGLang"),
        ({"backend": "vllm", "vllm_kwargs": {"logprobs_mode": "raw_logprobs"}}, "vllm_kwargs.logprobs_mode is set"),
    ],
)
def test_an_engine_that_cannot_run_is_refused_before_anything_is_built(tiny_model, generation, message):
    class NoWorkers:
        size, device_type = 4, "cpu"

    with pytest.raises(UserError, match=message):
        registry.build_generator(setting(tiny_model(), **generation).policy, NoWorkers(), tiny.tokenizer())


@pytest.mark.parametrize(("tp", "ep", "times"), [(2, 2, None), (2, 8, 4), (1, 4, 4)])
def test_vllm_spreads_experts_over_one_engine_and_says_so_once_if_more_was_asked(tiny_model, caplog, tp, ep, times):
    sizes = {"tensor_parallel_size": tp, "expert_parallel_size": ep}
    for _ in range(2):
        plan = registry.plan(setting(tiny_model("qwen3_moe"), "cuda", vllm_cfg=sizes))
    assert (plan.size, plan.options["enable_expert_parallel"], plan.problems) == (tp, tp > 1, [])
    assert [f"holds {times} times as many experts" in line for line in caplog.messages] == [True] * bool(times)


def test_a_back_end_must_be_an_engine(tiny_model):
    with pytest.raises(UserError, match="must be a subclass of"):
        registry.plan(setting(tiny_model(), backend="json.JSONDecoder"))


def test_auto_is_vllm_on_cuda_and_spmd_across_nodes(tiny_model):
    assert registry.plan(setting(tiny_model())) is None
    for pool, executor, processes in [((1, 4), "mp", "node"), ((2, 2), "external_launcher", "worker")]:
        plan = registry.plan(setting(tiny_model(), "cuda", pool, vllm_cfg={"tensor_parallel_size": 4}))
        assert (plan.options["distributed_executor_backend"], plan.processes, plan.problems) == (
            executor,
            processes,
            [],
        )
        assert not [name for name in plan.variables if "CPU" in name or "TARGET" in name]


@pytest.mark.parametrize(
    ("family", "generation", "title"),
    [
        ("llama", {}, None),
        ("llama", {"vllm_cfg": {}, "top_k": 5, "builtin_cfg": {"max_batch_size": 4}}, None),
        ("llama", {"vllm_cfg": {"tensor_parallel_size": 1}}, "vLLM"),
        ("llama", {"vllm_kwargs": {"max_num_seqs": 4}}, "vLLM"),
        ("llama", {"colocated": {"enabled": False}}, "vLLM"),
        ("qwen3_5", {}, "vLLM"),
    ],
)
def test_auto_is_built_in_on_one_gpu_unless_the_recipe_or_the_model_wants_vllm(tiny_model, family, generation, title):
    plan = registry.plan(setting(tiny_model(family), "cuda", (1, 1), **generation))
    assert (plan and plan.title) == title


@pytest.mark.parametrize(("vllm_cfg", "title"), [({}, None), ({"enforce_eager": True}, "vLLM")])
def test_an_evaluation_chooses_its_engine_in_the_same_way(tiny_model, vllm_cfg, title):
    policy = EvalRecipe.model_validate({"generation": {"model_name": tiny_model(), "vllm_cfg": vllm_cfg}}).as_policy()
    plan = registry.plan(EngineContext(policy, load_config(policy), "cuda", ResourcePool(1, 1)))
    assert (plan and plan.title) == title


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("family", "asked", "expected"), [("llama", None, "dummy"), ("llama", "auto", "auto"), ("gemma3", None, "auto")]
)
def test_the_load_format_is_dummy_unless_a_quirk_or_the_recipe_says_otherwise(
    tiny_model, backend, family, asked, expected
):
    plan = registry.plan(setting(tiny_model(family), backend=backend, **{f"{backend}_cfg": {"load_format": asked}}))
    assert plan.options["load_format"] == expected


@pytest.mark.parametrize(
    ("family", "kwargs", "expected"), [("llama", {}, None), ("qwen3_5", {}, 256), ("qwen3_5", {"max_num_seqs": 8}, 8)]
)
def test_vllm_chooses_its_batch_size_unless_each_sample_needs_a_recurrent_state(tiny_model, family, kwargs, expected):
    plan = registry.plan(setting(tiny_model(family), "cuda", vllm_kwargs=kwargs))
    assert (plan.options.get("max_num_seqs"), plan.problems) == (expected, [])


@pytest.mark.parametrize(
    ("settings", "meanwhile"),
    [
        ("", ""),
        ("max_split_size_mb:64, expandable_segments: True", "max_split_size_mb:64, expandable_segments: False"),
    ],
)
def test_the_buffer_for_cuda_ipc_is_not_in_an_expandable_segment(monkeypatch, request, settings, meanwhile):
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    request.addfinalizer(partial(write, read() or "expandable_segments:False"))
    write(settings)
    seen = []

    def allocate(*_, **__):
        seen.append(read())
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", allocate)
    with pytest.raises(torch.OutOfMemoryError):
        StagingBuffer({"weight": torch.ones(3)}, torch.device("cuda"))
    assert (seen, read()) == ([meanwhile], settings)


def test_an_engine_has_the_allocator_settings_of_its_recipe_and_not_the_trainers(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.setenv(name, "expandable_segments:True")
    for own in ({}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}):
        process = EngineProcess("engine", None, own)
        child = psutil.Process(process.child.popen.pid)
        assert eventually(child.environ)
        assert {name: value for name, value in child.environ().items() if "ALLOC_CONF" in name} == own
        process.close()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "qwen3_vl"])
def test_a_refit_without_images_has_the_names_of_the_published_files(tiny_vlm, family):
    config = load_config(PolicyConfig(model_name=tiny_vlm(family)))
    trained = skeleton(config)
    sent = PublishedNames(config, trained).convert(files.stored_tensors(trained))
    stored = load_file(Path(tiny_vlm(family), "model.safetensors"))
    expected = {name: own.shape for name, own in stored.items() if family != "qwen3_5" or ".visual." not in name}
    assert {name: own.shape for name, own in sent.items()} == expected


@pytest.mark.parametrize(
    ("family", "generation", "message"),
    [
        ("minicpm3", {"backend": "sglang"}, "SGLang cannot take new weights for a `minicpm3` model"),
        ("roberta", {"backend": "vllm"}, "vLLM cannot take new weights for a `roberta` model"),
        ("phi", {"backend": "vllm", "vllm_cfg": {"load_format": "dummy"}}, "loses the bias of a `phi` head"),
    ],
)
def test_a_family_that_a_refit_would_not_fill_is_refused(tiny_model, family, generation, message):
    context = replace(setting(tiny_model(), **generation), config=AutoConfig.for_model(family))
    assert [message in problem for problem in registry.plan(context).problems] == [True]


@pytest.mark.parametrize(("value", "refusals"), [(True, 0), (False, 1)])
def test_an_engines_argument_may_repeat_what_the_recipe_decides(tiny_model, value, refusals):
    plan = registry.plan(setting(tiny_model("llama"), "cuda", vllm_kwargs={"language_model_only": value}))
    assert len(plan.problems) == refusals
