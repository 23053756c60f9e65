"""A fast path that differs or fails is announced and left out, and a GPU's sizes come from its free memory."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from nemo_rl.cluster import sizes
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.engines import BuiltinConfig
from nemo_rl.generation.engines.builtin import engine, fast_paths, memory
from nemo_rl.generation.engines.builtin.forward import FusedForward, Kernels, ModuleForward
from nemo_rl.generation.engines.builtin.memory import GIB, CacheBudget
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.kernels import cpu, paged_attention, sampling
from tests import tiny
from tests.generation.engines.runners import Uncaptured, parts
from tests.generation.harness import LiveWeights, generator, logprob_error, prompt


def fails(*_):
    raise RuntimeError("no kernel image")


def without_the_newest_key(query, cache, batch, *rest):
    return paged_attention.attend(query, cache, replace(batch, end_key=(batch.end_key - 1).clamp(min=1)), *rest)


def without_the_shared_pages(query, cache, batch, *rest):
    return paged_attention.attend(query, cache, replace(batch, tiles=batch.tiles[-1:]), *rest)


FAULTS = {
    "raises": ({"attend": fails}, "failed with RuntimeError: no kernel image"),
    "mask": ({"attend": without_the_newest_key}, "off by"),
    "sharing": ({"attend": without_the_shared_pages}, "off by"),
    "store": ({"store": lambda key, value, *rest: paged_attention.store(value, key, *rest)}, "off by"),
    "draw": ({"draw": lambda x, heat, seeds, indices: sampling.draw(x, heat, seeds, 0 * indices)}, "off by"),
}


@pytest.mark.skipif(not cpu.kernels(), reason="this CPU has no kernels")
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_kernels_are_announced_and_the_plain_ones_give_the_right_numbers(tiny_model, monkeypatch, caplog, fault):
    folder, requests = tiny_model(**tiny.WIDE), [Request(prompt(40), range(3), 5)]
    monkeypatch.setattr(fast_paths, "cpu_kernels", lambda: Kernels(**FAULTS[fault][0]))
    generator(folder, builtin_cfg={"use_kernels": False})
    assert "In a trial" not in caplog.text
    results = generator(folder).generate(requests, Sampling())
    (warning,) = (line for line in caplog.messages if "In a trial" in line)
    assert FAULTS[fault][1] in warning
    assert "builtin_cfg.use_kernels=false" in warning
    assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


class Fused(ModuleForward):
    takes = FusedForward.takes


class WrongFused(Fused):
    def __call__(self, inputs, *rest):
        return super().__call__(replace(inputs, positions=0 * inputs.positions), *rest)


class Graphs(Uncaptured):
    def __init__(self, device):
        self.captured = set()


class StaleGraphs(Graphs):
    """A replay gives the tokens of the capture again, as it would if the step kept a number on the host."""

    def run(self, rows, key, step):
        buffers = step.args[0]
        step()
        if key in self.captured:
            buffers.logprobs[:, 1:] = buffers.logprobs[:, :1]
        self.captured.add(key)


@pytest.mark.parametrize(
    ("replaced", "keys", "expected", "warned"),
    [
        ({}, {}, (True, True, True), None),
        ({}, {"use_kernels": False}, (False, False, False), None),
        ({}, {"fuse_layers": False}, (True, False, True), None),
        ({}, {"enforce_eager": True}, (True, True, False), None),
        ({"triton_kernels": fails}, {}, (False, False, False), "use_kernels=false"),
        ({"FusedForward": WrongFused}, {}, (True, False, True), "fuse_layers=false"),
        ({"CudaGraphs": StaleGraphs}, {}, (True, True, False), "enforce_eager=true"),
    ],
)
def test_each_of_a_gpus_fast_paths_has_its_key_and_its_trial(
    tiny_model, monkeypatch, caplog, replaced, keys, expected, warned
):
    """Stand-ins on a CPU take the place of the three."""
    fast = Kernels(attend=lambda *arguments: paged_attention.attend(*arguments))
    stand_ins = {"triton_kernels": lambda: fast, "FusedForward": Fused, "CudaGraphs": Graphs, "_Uncaptured": Graphs}
    for name, value in (stand_ins | {"_is_cuda": lambda _: True} | replaced).items():
        monkeypatch.setattr(fast_paths, name, value)
    runner = fast_paths.build_runner(
        *parts(tiny_model(), "cpu"), BuiltinConfig(**keys), "policy.generation.builtin_cfg"
    )
    assert (runner._kernels is fast, isinstance(runner._forward, Fused), bool(runner._graphs)) == expected
    assert [warned in line for line in caplog.messages if "In a trial" in line] == [True] * bool(warned)


QWEN3 = AutoConfig.for_model("qwen3", num_hidden_layers=28, num_key_value_heads=8, head_dim=128)  # 112 KiB a token


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(free=65 * GIB, kind="H100")
    monkeypatch.setattr(sizes, "free_bytes", lambda _: card.free)
    monkeypatch.setattr(sizes, "device_kind", lambda _: card.kind)
    return card


def budget(device="cuda", max_length=8192, saved=None, **keys):
    return CacheBudget(BuiltinConfig(**keys), QWEN3, torch.bfloat16, torch.device(device), max_length, saved)


@pytest.mark.parametrize(
    ("free", "settings", "gib", "batch"),
    [
        (65, {}, 36, 1024),  # 0.6 × 65 is 39, and its first four bits are 36
        (5, {}, 3, 88),  # a tenth of 5 GiB holds the logits of 88 samples
        (65, {"max_length": 224}, 28, 1024),  # 1,024 samples of 256 tokens could fill no more
        (65, {"kv_cache_gb": 2.0}, 2, 72),  # it holds 73 samples of 256 tokens
        (65, {"max_batch_size": 256}, 36, 256),
        (65, {"kv_cache_gb": 70, "max_batch_size": 3}, 70, 3),
        (65, {"device": "cpu"}, 2, 256),
    ],
)
def test_sizes_come_from_a_gpus_free_memory_unless_the_recipe_sets_them(gpu, caplog, free, settings, gib, batch):
    gpu.free = free * GIB
    with caplog.at_level(logging.INFO, logger=memory.__name__):
        own = budget(**settings)
    assert (own.cache_bytes(), own.max_batch_size) == (gib * GIB, batch)
    printed = f"a KV cache of {gib} GiB and up to {batch} samples at once, from {free}.0 GiB of free memory"
    assert (printed in caplog.text) == (own.chosen is not None) == (len(settings) < 2 and "device" not in settings)


def test_a_resume_reuses_the_sizes_on_the_same_kind_of_gpu_only(gpu, tmp_path):
    budget().chosen.write(tmp_path)
    gpu.free, saved = 50 * GIB, sizes.Sizes.read(tmp_path)
    assert (budget(saved=saved).cache_bytes(), budget(saved=saved).max_batch_size) == (36 * GIB, 1024)
    assert budget(saved=saved, kv_cache_gb=4).cache_bytes() == 4 * GIB
    gpu.kind = "A100"
    assert (budget(saved=saved).cache_bytes(), budget(saved=saved).max_batch_size) == (30 * GIB, 880)


def test_a_cache_that_has_ceased_to_fit_is_sized_again(gpu, caplog):
    own = budget()
    gpu.free = 20 * GIB
    with caplog.at_level(logging.INFO, logger=memory.__name__):
        assert own.cache_bytes() == own.chosen.values["cache_bytes"] == 12 * GIB
    assert "since only 20.0 GiB is free now" in caplog.text


def test_a_generator_keeps_its_engines_sizes_and_hands_them_to_the_next(tiny_model, monkeypatch, tmp_path):
    chosen, given = sizes.Sizes("H100", {"max_batch_size": 24}), []
    monkeypatch.setattr(CacheBudget, "chosen", chosen)
    monkeypatch.setattr(engine, "CacheBudget", lambda *own: given.append(own[-2]) or CacheBudget(*own))
    first = generator(tiny_model(), workers=(workers := LocalGroup("cpu")))
    workers.device_type = "cuda"
    first.load_weights(LiveWeights(tiny_model()))
    first.save(tmp_path / "rollouts")

    second = generator(tiny_model(), loaded=False)
    second.load(tmp_path / "rollouts")
    second.load_weights(LiveWeights(tiny_model()))
    assert given[0] is None
    assert given[-1] == chosen
