"""What is particular to the built-in engine: its scheduling, its memory and where its weights live."""

import copy
import gc
import logging
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig

from nemo_rl.cluster import progress
from nemo_rl.cluster.interface import Rank
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.backends.builtin import cache
from nemo_rl.generation.backends.builtin.memory import GIB, cache_bytes, token_bytes
from nemo_rl.generation.backends.builtin.replica import Replica
from nemo_rl.generation.generator import spread
from nemo_rl.generation.interface import Request, Sampling
from tests import tiny
from tests.generation.harness import (
    BucketWeights,
    LiveWeights,
    generator,
    logprob_error,
    prompt,
    tokens,
    uneven_requests,
)

OFTEN = list(range(3, 30))  # stop tokens that end samples at uneven lengths
LLAMA_TOKEN_BYTES = 2 * 2 * (8 + 8) * 4  # layers × KV heads × (key + value) × fp32


def room_for(count, each=LLAMA_TOKEN_BYTES):
    return {"kv_cache_gb": count * each / GIB}


def forward_passes(model):
    """A list that gains the arguments of every pass, except the one-token probe."""
    calls = []

    def record(_, args, kwargs):
        if not isinstance(kwargs.get("attender"), cache._Probe):
            calls.append({name: value for name, value in kwargs.items() if name != "attender"})

    model.register_forward_pre_hook(record, with_kwargs=True)
    return calls


@pytest.fixture
def allocations(monkeypatch):
    """Each pool's bytes, with weak references to its tensors. Pools start as NaN, as fresh memory may."""
    made, build = [], cache.Pool.__init__

    def record(pool, *args):
        build(pool, *args)
        tensors = {tensor for layer in pool.layers for tensor in layer}
        for tensor in tensors:
            tensor.fill_(torch.nan)
        made.append(SimpleNamespace(bytes=sum(t.nbytes for t in tensors), tensors=list(map(weakref.ref, tensors))))

    monkeypatch.setattr(cache.Pool, "__init__", record)
    return made


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4", "qwen3_5", "mamba"])
def test_limits_do_not_change_results(tiny_model, family, allocations):
    folder, requests = tiny_model(family), uneven_requests()
    weights, each = LiveWeights(folder), token_bytes(AutoConfig.from_pretrained(folder), torch.float32) or 1
    expected = tokens(generator(folder, weights, stop_token_ids=OFTEN).generate(requests, Sampling()))
    for limits in ({"max_batch_size": 2}, room_for(70, each), room_for(20, each)):
        results = generator(folder, weights, stop_token_ids=OFTEN, builtin_cfg=limits).generate(requests, Sampling())
        assert tokens(results) == expected
        assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


def test_under_a_small_budget_samples_join_and_each_prompt_is_read_once(tiny_model, allocations):
    requests = [Request(prompt(8, index), range(7 * index, 7 * index + 7), 13) for index in range(4)]
    weights = LiveWeights(tiny_model())
    calls, ticks = forward_passes(weights.model), progress.ticks()
    engine = generator(tiny_model(), weights, stop_token_ids=OFTEN, builtin_cfg=room_for(80))
    results = engine.generate(requests, Sampling())

    prefills = [call for call in calls if call["input_ids"].shape[1] > 1]
    assert [t for call in prefills for t in call["input_ids"][0].tolist()] == [t for r in requests for t in r.prompt]
    assert sum(len(call["logits_to_keep"]) for call in prefills) == len(requests)

    steps = [call["position_ids"][:, 0].tolist() for call in calls if call["input_ids"].shape[1] == 1]
    assert max(map(len, steps)) < 7, "a group is larger than the batch"
    assert sum(min(step) == 8 < max(step) for step in steps) > 5, "new samples decode beside older ones"
    assert sum(map(len, steps)) == sum(len(ids) - 1 for group in tokens(results) for ids in group), "no idle rows"
    assert progress.ticks() - ticks >= len(steps)
    assert len(allocations) == 2
    assert sum(pool.bytes for pool in allocations) <= 80 * LLAMA_TOKEN_BYTES


@pytest.mark.parametrize(
    ("family", "each"),
    [("llama", LLAMA_TOKEN_BYTES), ("gemma4", 2 * (8 + 8 + 16 + 16) * 4)],  # Gemma 4's last two layers store nothing
)
def test_the_cache_is_as_large_as_the_call_needs_and_is_gone_after_it(tiny_model, allocations, family, each):
    folder = tiny_model(family)
    engine = generator(folder)
    gc.disable()  # freed at once, and not whenever cycles are next collected
    try:
        engine.generate([Request(prompt(10, index), range(4), 6) for index in range(3)], Sampling())
        assert not any(tensor() is not None for pool in allocations for tensor in pool.tensors)
    finally:
        gc.enable()
    assert [pool.bytes for pool in allocations] == [3 * 10 * each, 12 * 5 * each]

    config = AutoConfig.from_pretrained(folder)
    policy = PolicyConfig.model_validate({"model_name": folder, "generation": {"max_new_tokens": 6}})
    assert cache_bytes(policy, config, torch.float32, 12, 3, prompt_length=10) == 90 * each


def test_the_estimate_stops_at_the_budget(tiny_model):
    policy = PolicyConfig.model_validate({"model_name": tiny_model(), "generation": {"builtin_cfg": room_for(5000)}})
    config = AutoConfig.from_pretrained(tiny_model())
    assert cache_bytes(policy, config, torch.float32, 64, 8) == 5000 * LLAMA_TOKEN_BYTES


@pytest.mark.parametrize(("family", "each"), [("llama", LLAMA_TOKEN_BYTES), ("qwen3_5", LLAMA_TOKEN_BYTES // 2)])
def test_a_request_that_can_never_fit_is_refused_before_any_work(tiny_model, family, each):
    weights = LiveWeights(tiny_model(family))
    calls, engine = (
        forward_passes(weights.model),
        generator(tiny_model(family), weights, builtin_cfg=room_for(20, each)),
    )
    with pytest.raises(UserError, match=r"kv_cache_gb=.* 12 prompt tokens and 10 new ones; raise it to"):
        engine.generate([Request(prompt(2), [0], 2), Request(prompt(12), [0], 10)], Sampling())
    assert not calls
    assert len(engine.generate([Request(prompt(12), [0], 9)], Sampling())[0]) == 1


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_prompts_and_completions_cross_every_block_border(tiny_model, family, allocations):
    folder = tiny_model(family, max_position_embeddings=2048)
    requests = [Request(prompt(length, length), [length], 40) for length in (1100, 3, 1030)]
    results = generator(folder, ignore_eos=True).generate(requests, Sampling())
    assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


def test_the_live_model_is_read_in_place_and_left_alone(tiny_model):
    weights, newer, requests = LiveWeights(tiny_model()), tiny.plain(tiny_model(seed=1)), uneven_requests()
    engine = generator(tiny_model(), weights)
    engine.generate(requests, Sampling())
    weights.model.load_state_dict(newer.state_dict())
    random_state = torch.get_rng_state()
    assert logprob_error(newer, requests, engine.generate(requests, Sampling())) < 2e-5
    torch.testing.assert_close(weights.model.state_dict(), newer.state_dict(), rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_fsdp_the_cache_is_bf16_and_the_model_can_still_train(tiny_model, allocations, device):
    folder, workers, requests = tiny_model("gemma4"), LocalGroup(device), [Request(prompt(10), range(4), 9)]
    weights = LiveWeights(folder)
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*weights.model.to(device).model.layers, weights.model):
        fully_shard(module, mesh=init_device_mesh(device, (1,)), mp_policy=mixed)
    results = generator(folder, weights, workers=workers, precision="bfloat16").generate(requests, Sampling())
    assert sum(pool.bytes for pool in allocations) == (10 + 4 * 8) * 2 * (8 + 8 + 16 + 16) * 2
    assert 1e-4 < logprob_error(tiny.plain(folder), requests, results) < 0.2

    mean = SimpleNamespace(attend=lambda q, k, v, spec: (q + k.mean() + v.mean()).transpose(1, 2))
    weights.model(torch.tensor([prompt(4)], device=device), use_cache=False, attender=mean).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in weights.model.parameters())


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_bf16_replica_is_tied_draws_no_weights_and_keeps_fp32_buffers(tiny_model, family):
    plain, random_state = tiny.plain(tiny_model(family)), torch.get_rng_state()
    model = Replica(plain.config, torch.bfloat16, torch.device("cpu")).model
    assert torch.equal(random_state, torch.get_rng_state())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)


class Copies:
    """A group of workers that, like other processes, get only copies of what they are sent."""

    size, device_type, local = 3, "cpu", None

    def create(self, factory, *args):
        sent = pickle.dumps(args)
        self.objects = [factory(Rank(i, self.size, torch.device("cpu")), *pickle.loads(sent)) for i in range(self.size)]
        return self

    def call(self, method, *args):
        return self.scatter(method, [args] * self.size)

    def scatter(self, method, args):
        return [getattr(one, method)(*copy.deepcopy(a)) for one, a in zip(self.objects, args, strict=True)]


@pytest.mark.parametrize("count", [5, 1])
def test_several_workers_give_the_results_of_one_even_when_some_are_idle(tiny_model, count):
    folder, requests = tiny_model("qwen3"), uneven_requests()[:count]
    several = generator(folder, workers=Copies(), stop_strings=["a"]).generate(requests, Sampling())
    assert tokens(several) == tokens(generator(folder, stop_strings=["a"]).generate(requests, Sampling()))


def test_requests_are_spread_by_tokens():
    requests = [Request([1] * length, range(n), 10) for length, n in [(10, 1), (10, 1), (20, 4), (10, 1)]]
    assert spread(requests, [0, 0]) == [[2], [0, 1, 3]]


def test_the_fallback_is_announced_and_reads_a_prompt_once(tiny_model, caplog):
    weights = LiveWeights(tiny_model("mamba"))
    calls = forward_passes(weights.model)
    with caplog.at_level(logging.WARNING, logger="nemo_rl"):
        generator(tiny_model())
        assert "transformers' own cache" not in caplog.text
        engine = generator(tiny_model("mamba"), weights, ignore_eos=True, builtin_cfg={"max_batch_size": 3})
    assert "transformers' own cache" in caplog.text
    engine.generate([Request(prompt(9), range(5), 3)], Sampling())
    assert [tuple(call["input_ids"].shape) for call in calls] == [(1, 9), (3, 1), (3, 1), (2, 1), (2, 1)]


@pytest.mark.parametrize("family", ["bloom", "openai-gpt"])  # with a cache but no position ids; with no cache
def test_architectures_that_predate_the_attention_interface_generate(tiny_model, family):
    folder, requests = tiny_model(family), uneven_requests()
    results = generator(folder, stop_token_ids=OFTEN).generate(requests, Sampling())
    assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cuda_draws_what_a_cpu_draws_and_frees_its_cache(tiny_model, family):
    folder, requests, plain = tiny_model(family), uneven_requests(), tiny.plain(tiny_model(family))
    engine = generator(folder, BucketWeights(plain), workers=LocalGroup("cuda"), stop_token_ids=OFTEN)
    results = engine.generate(requests, Sampling())
    assert tokens(results) == tokens(generator(folder, stop_token_ids=OFTEN).generate(requests, Sampling()))
    assert logprob_error(plain, requests, results) < 1e-4

    before = torch.cuda.memory_allocated()
    engine.generate(requests, Sampling())
    assert torch.cuda.memory_allocated() == before
