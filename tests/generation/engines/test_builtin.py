"""What is particular to the built-in engine: its scheduling, its memory and where its weights live."""

import gc
import logging
import threading
import weakref
from concurrent import futures
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig

from nemo_rl.batch import Batch
from nemo_rl.cluster import progress
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.engines.builtin import cache, paged, tables
from nemo_rl.generation.engines.builtin.memory import GIB, cache_bytes, token_bytes
from nemo_rl.generation.engines.builtin.replica import Replica
from nemo_rl.generation.engines.builtin.runner import Runner
from nemo_rl.generation.engines.builtin.scheduler import Decode
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.paged_attention import PAGE_SIZE
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.cluster.probes import eventually
from tests.generation.harness import (
    BucketWeights,
    Copies,
    LiveWeights,
    generator,
    logprob_error,
    prompt,
    tokens,
    uneven_requests,
    with_logits,
)
from tests.training import oracle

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
    """The bytes of each cache's pages, with a weak reference to them. Small ones start as NaN, as fresh memory may."""
    made, allocate = [], cache.KVCache.allocate

    def record(own, pages):
        allocate(own, pages)
        if own._memory.nbytes < 2**24:
            own._memory.fill_(torch.nan)
        made.append(SimpleNamespace(bytes=pages * own.page_bytes, dtype=own.dtype, memory=weakref.ref(own._memory)))

    monkeypatch.setattr(cache.KVCache, "allocate", record)
    return made


@pytest.fixture
def steps(monkeypatch):
    """Each step that is run, as the spans of a prefill or as how many tokens each decoding sample had drawn."""
    seen, run = [], Runner.run

    def record(runner, step):
        decodes = isinstance(step, Decode)
        seen.append([own.drawn for own in step.samples] if decodes else [own.span for own in step.chunks])
        return run(runner, step)

    monkeypatch.setattr(Runner, "run", record)
    return seen


def tokens_read(steps):
    return sum(len(span) for step in steps for span in step if isinstance(span, range))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4", "qwen3_5", "mamba"])
def test_limits_do_not_change_results(tiny_model, family, allocations):
    folder, requests = tiny_model(family), uneven_requests()
    weights, each = LiveWeights(folder), token_bytes(AutoConfig.from_pretrained(folder), torch.float32) or 1
    expected = tokens(generator(folder, weights, stop_token_ids=OFTEN).generate(requests, Sampling()))
    for limits in ({"max_batch_size": 2}, room_for(70, each), room_for(20, each), {"enable_prefix_caching": False}):
        results = generator(folder, weights, stop_token_ids=OFTEN, builtin_cfg=limits).generate(requests, Sampling())
        assert tokens(results) == expected
        assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


@pytest.mark.parametrize(("family", "shape"), [("llama", tiny.WIDE), ("gemma4", {})])
def test_bursts_chunks_and_samples_set_aside_do_not_change_results(
    tiny_model, monkeypatch, allocations, steps, family, shape
):
    """With a GPU's way of stepping, bad words, and a cache that holds under a third of what the samples need."""
    folder, settings = tiny_model(family, **shape), {"stop_token_ids": [3, 4], "bad_words": ["a", "bc", "def"]}
    requests = [Request(prompt(length, length), range(length, length + 3), 60) for length in (70, 3, 33)]
    engine = generator(folder, **settings)
    steps.clear()  # of the kernels' trial
    expected = engine.generate(requests, Sampling(0.9, 200, 0.99))
    assert tokens_read(steps) == 70 + 3 + 33

    monkeypatch.setattr(paged, "ON_CPU", (20, 7))
    monkeypatch.setattr(tables, "PART_KEYS", 32)
    limits = room_for(200, token_bytes(AutoConfig.from_pretrained(folder), torch.float32))
    engine = generator(folder, builtin_cfg=limits, **settings)
    steps.clear()
    results = engine.generate(requests, Sampling(0.9, 200, 0.99))
    assert tokens_read(steps) > 70 + 3 + 33 + 3 * PAGE_SIZE, "samples were set aside and read again"
    assert tokens(results) == tokens(expected)
    for ours, theirs in zip(sum(results, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-5)


def test_under_a_small_batch_samples_join_and_each_prompts_full_pages_are_read_once(tiny_model, steps):
    requests = [Request(prompt(33, index), range(7 * index, 7 * index + 7), 13) for index in range(4)]
    ticks, engine = progress.ticks(), generator(tiny_model(), stop_token_ids=OFTEN, builtin_cfg={"max_batch_size": 5})
    results = engine.generate(requests, Sampling())

    spans = [span for step in steps for span in step if isinstance(span, range)]
    assert spans.count(range(33)) == 4
    assert set(spans) == {range(33), range(32, 33)}, "a group is larger than the batch"
    decodes = [step for step in steps if isinstance(step[0], int)]
    assert max(map(len, decodes)) == 5
    assert sum(min(step) == 1 < max(step) for step in decodes) > 5, "new samples decode beside older ones"
    assert sum(map(len, decodes)) == sum(len(ids) - 1 for group in tokens(results) for ids in group), "no idle rows"
    assert progress.ticks() - ticks >= len(steps)


def test_max_new_tokens_reserves_nothing(tiny_model, steps):
    engine = generator(tiny_model(), stop_token_ids=list(range(3, 130)), builtin_cfg=room_for(600))
    (drawn,) = engine.generate([Request(prompt(3), range(16), 500)], Sampling())
    assert len(steps) == max(len(one.token_ids) for one in drawn)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_later_turn_reads_only_what_is_new_until_the_weights_change_or_the_engine_sleeps(tiny_model, steps, family):
    folder, text = tiny_model(family), prompt(100)
    engine, newer = generator(folder, ignore_eos=True), tiny.plain(tiny_model(family, seed=1))
    ((reply,),) = engine.generate([Request(text, [0], 20)], Sampling())
    second = [Request([*text, *reply.token_ids, *prompt(9)], [1], 4)]
    for change, model, read in [
        (lambda: None, tiny.plain(folder), 129 - 112),
        (lambda: engine.load_weights(BucketWeights(newer)), newer, 129),
        (lambda: None, newer, 1),
        (engine.sleep, newer, 129),
    ]:
        change()
        steps.clear()
        assert logprob_error(model, second, engine.generate(second, Sampling())) < 2e-5
        assert tokens_read(steps) == read


def test_a_request_that_is_submitted_joins_those_under_way(tiny_model, steps):
    engine, started = generator(tiny_model(), ignore_eos=True), []
    long, short = Request(prompt(5), [0], 200), Request(prompt(7), [1, 2], 3)
    first = engine.submit(long, Sampling())
    assert eventually(lambda: len(steps) > 2)
    second = engine.submit(short, Sampling(top_k=3))
    second.add_done_callback(lambda _: started.append(first.done()))
    assert not futures.wait([first, second], 60).not_done
    assert started == [False]
    assert max(map(len, steps)) == 3
    expected = engine.generate([long], Sampling()) + engine.generate([short], Sampling(top_k=3))
    assert tokens([first.result(), second.result()]) == tokens(expected)
    assert eventually(lambda: "nemo_rl generator" not in [thread.name for thread in threading.enumerate()])


def test_a_request_that_is_submitted_joins_a_call_that_blocks(tiny_model, steps):
    engine = generator(tiny_model(), ignore_eos=True)
    with futures.ThreadPoolExecutor(1) as pool:
        blocking = pool.submit(engine.generate, [Request(prompt(5), [0], 300)], Sampling())
        assert eventually(lambda: len(steps) > 2)
        with pytest.raises(RunError, match="cannot sleep while requests are under way"):
            engine.sleep()
        engine.submit(Request(prompt(7), [1], 3), Sampling()).result(60)
        assert len(blocking.result(60)[0][0].token_ids) == 300
    assert max(map(len, steps)) == 2


def test_a_refused_request_fails_alone_and_a_callback_may_generate(tiny_model):
    engine, later = generator(tiny_model(), ignore_eos=True, builtin_cfg=room_for(112)), []
    bystander = engine.submit(Request(prompt(3), [0], 100), Sampling())
    bystander.add_done_callback(lambda _: later.extend(engine.generate([Request(prompt(3), [0, 1], 3)], Sampling())))
    assert "cannot hold one sample" in str(engine.submit(Request(prompt(60), [0], 60), Sampling()).exception(60))
    assert len(bystander.result(60)[0].token_ids) == 100
    assert eventually(lambda: later)
    with pytest.raises(UserError, match="no tokens"):
        engine.submit(Request([], [0], 3), Sampling())


def test_after_an_interrupted_prefill_no_unwritten_page_is_read(tiny_model, allocations):
    weights, requests = LiveWeights(tiny_model()), [Request(prompt(50), [0, 1], 3)]
    engine = generator(tiny_model(), weights, builtin_cfg=room_for(500))

    def interrupt(*_):
        raise KeyboardInterrupt

    with weights.model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine.generate(requests, Sampling())
    assert logprob_error(tiny.plain(tiny_model()), requests, engine.generate(requests, Sampling())) < 2e-5


@pytest.mark.parametrize(
    ("family", "each"),
    [("llama", LLAMA_TOKEN_BYTES), ("gemma4", 2 * (8 + 8 + 16 + 16) * 4)],  # Gemma 4's last two layers store nothing
)
def test_the_cache_keeps_to_its_budget_and_is_gone_when_the_engine_sleeps(tiny_model, allocations, family, each):
    folder = tiny_model(family)
    engine = generator(folder, builtin_cfg=room_for(1600, each))
    gc.disable()  # freed at once, and not whenever cycles are next collected
    try:
        engine.generate([Request(prompt(10, index), range(4), 6) for index in range(3)], Sampling())
        engine.sleep()
        assert [own.memory() for own in allocations] == [None]
    finally:
        gc.enable()
    assert allocations[0].bytes == 1600 * each

    config = AutoConfig.from_pretrained(folder)
    policy = PolicyConfig.model_validate({"model_name": folder, "generation": {"max_new_tokens": 6}})
    assert cache_bytes(policy, config, torch.float32, 12, 3, prompt_length=45) == (3 * 2 + 12 * 2) * PAGE_SIZE * each


def test_five_sliding_layers_for_each_full_one_make_pages_of_one_size():
    kinds = [AttentionSpec(index, 1.0, None if index % 6 == 5 else 512) for index in range(12)]
    own = cache.KVCache([cache.Layer(spec, 4, 1, 8, 8, torch.float32) for spec in kinds], torch.device("cpu"))
    assert (own.windows, own.page_bytes) == ((None, *[512] * 5), PAGE_SIZE * 2 * 16 * 4)
    assert own.group_of == (1, 1, 2, 2, 3, 0, 3, 4, 4, 5, 5, 0)


def test_the_estimate_stops_at_the_budget(tiny_model):
    policy = PolicyConfig.model_validate({"model_name": tiny_model(), "generation": {"builtin_cfg": room_for(5000)}})
    config = AutoConfig.from_pretrained(tiny_model())
    assert cache_bytes(policy, config, torch.float32, 64, 8) == 5000 * LLAMA_TOKEN_BYTES


@pytest.mark.parametrize(("family", "each"), [("llama", LLAMA_TOKEN_BYTES), ("qwen3_5", LLAMA_TOKEN_BYTES // 2)])
def test_a_request_that_can_never_fit_is_refused_before_any_work(tiny_model, family, each):
    weights = LiveWeights(tiny_model(family))
    engine = generator(tiny_model(family), weights, builtin_cfg=room_for(32, each))
    calls = forward_passes(weights.model)  # after the engine's trials at its start
    with pytest.raises(UserError, match=r"kv_cache_gb=.* 12 prompt tokens and 22 new ones; raise it to"):
        engine.generate([Request(prompt(2), [0], 2), Request(prompt(12), [0], 22)], Sampling())
    assert not calls
    assert len(engine.generate([Request(prompt(12), [0], 21)], Sampling())[0]) == 1 and calls


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_prompts_and_completions_cross_every_block_border(tiny_model, family, allocations):
    folder = tiny_model(family, max_position_embeddings=2048)
    requests = [Request(prompt(length, length), [length], 40) for length in (1100, 3, 1030)]
    results = generator(folder, ignore_eos=True).generate(requests, Sampling())
    assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


def test_the_live_model_is_read_in_place_and_left_alone(tiny_model):
    weights, newer, requests = LiveWeights(tiny_model()), tiny.plain(tiny_model(seed=1)), uneven_requests()
    engine, requests = generator(tiny_model(), weights), [*requests, Request(prompt(40), [0], 3)]
    engine.generate(requests, Sampling())
    weights.model.load_state_dict(newer.state_dict())
    random_state = torch.get_rng_state()
    assert logprob_error(newer, requests, engine.generate(requests, Sampling())) < 2e-5
    torch.testing.assert_close(weights.model.state_dict(), newer.state_dict(), rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_the_live_model_ends_the_reuse_of_its_prefixes(tiny_model, steps, precision):
    policy = oracle.policy_config(tiny_model(), precision=precision)
    trainer, requests = build_trainer(policy, LocalGroup("cpu")), [Request(prompt(40), [0], 3)]
    engine = generator(tiny_model(), trainer.weights(), precision=precision)
    for _ in range(2):
        engine.generate(requests, Sampling())
    assert tokens_read(steps) == 40 + 8
    trainer.train(Batch.from_lists([prompt(9)], [[False] + [True] * 8]), NLLLoss())
    engine.generate(requests, Sampling())
    assert tokens_read(steps) == 40 + 8 + 40


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_fsdp_the_cache_is_bf16_and_the_model_can_still_train(tiny_model, allocations, device):
    folder, workers, requests = tiny_model("gemma4"), LocalGroup(device), [Request(prompt(10), range(4), 9)]
    weights = LiveWeights(folder)
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*weights.model.to(device).model.layers, weights.model):
        fully_shard(module, mesh=init_device_mesh(device, (1,)), mp_policy=mixed)
    in_place = {"backend": "builtin", "builtin_cfg": {"use_kernels": False}}
    results = generator(folder, weights, workers=workers, precision="bfloat16", **in_place).generate(
        requests, Sampling()
    )
    assert [own.dtype for own in allocations] == [torch.bfloat16]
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


@pytest.mark.parametrize("count", [5, 1])
def test_several_workers_give_the_results_of_one_even_when_some_are_idle(tiny_model, count):
    folder, requests = tiny_model("qwen3"), uneven_requests()[:count]
    several = generator(folder, workers=Copies(), stop_strings=["a"]).generate(requests, Sampling())
    assert tokens(several) == tokens(generator(folder, stop_strings=["a"]).generate(requests, Sampling()))


def test_the_fallback_is_announced_and_reads_a_prompt_once(tiny_model, caplog):
    weights = LiveWeights(tiny_model("mamba"))
    calls = forward_passes(weights.model)
    with caplog.at_level(logging.WARNING, logger="nemo_rl"):
        generator(tiny_model())
        assert "transformers' own cache" not in caplog.text
        engine = generator(tiny_model("mamba"), weights, ignore_eos=True, builtin_cfg={"max_batch_size": 3})
    assert "transformers' own cache" in caplog.text and "In a trial" not in caplog.text
    calls.clear()
    engine.generate([Request(prompt(9), range(5), 3)], Sampling())
    assert [tuple(call["input_ids"].shape) for call in calls] == [(1, 9), (3, 1), (3, 1), (2, 1), (2, 1)]


def test_only_the_fallback_refuses_to_recompute_after_a_refit(tiny_model):
    mode = {"enabled": True, "in_flight_weight_updates": True, "recompute_kv_cache_after_weight_updates": True}
    with pytest.raises(UserError, match=r"for `mamba`.*keeps its cache"):
        generator(tiny_model("mamba"), asynchrony=mode)


def test_it_is_an_engine_like_any_other_and_can_be_hosted_in_a_process_of_its_own(tiny_model):
    """A mixture of experts, whose files hold its tensors in another form than its modules do."""
    folder, requests = tiny_model("qwen3_moe"), uneven_requests()
    hosted = generator(folder, backend="nemo_rl.generation.engines.builtin.engine.BuiltinEngine")
    assert logprob_error(tiny.plain(folder), requests, hosted.generate(requests, Sampling())) < 2e-5
    hosted.close()


def test_a_seed_draws_what_the_first_release_drew(tiny_model):
    weights = with_logits(tiny_model(), {token: token / 100 for token in range(3, tiny.VOCABULARY, 5)})
    results = generator(tiny_model(), weights).generate([Request([1], [0, 7, 2**64 - 1, -5], 4)], Sampling(0.8))
    assert tokens(results) == [[[188, 258, 243, 58], [258, 38, 138, 228], [238, 208, 143, 198], [193, 233, 188, 248]]]


@pytest.mark.parametrize("family", ["bloom", "openai-gpt"])  # with a cache but no position ids; with no cache
def test_architectures_that_predate_the_attention_interface_generate(tiny_model, family):
    folder, requests = tiny_model(family), uneven_requests()
    results = generator(folder, stop_token_ids=OFTEN).generate(requests, Sampling())
    assert logprob_error(tiny.plain(folder), requests, results) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cuda_draws_what_a_cpu_draws_and_frees_its_cache(tiny_model, family, caplog):
    """The second round replays the first one's graphs, on a cache that has been allocated again."""
    folder, plain = tiny_model(family), tiny.plain(tiny_model(family))
    requests = [*uneven_requests(), Request(prompt(300), range(20), 40)]
    settings = {"backend": "builtin", "stop_token_ids": OFTEN[:3], "builtin_cfg": {"kv_cache_gb": 0.1}}
    engine = generator(folder, BucketWeights(plain), workers=LocalGroup("cuda"), **settings)
    if family != "qwen3_moe":  # its experts may have to be chosen on the host
        assert "In a trial" not in caplog.text
    results = engine.generate(requests, Sampling())
    assert logprob_error(plain, requests, results) < 1e-4
    engine.sleep()
    before, in_the_way = torch.cuda.memory_allocated(), torch.empty(2**27, dtype=torch.uint8, device="cuda")
    assert engine.generate(requests, Sampling()) == results
    engine.sleep()
    del in_the_way
    assert torch.cuda.memory_allocated() == before
    assert tokens(results) == tokens(generator(folder, **settings).generate(requests, Sampling()))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_in_bf16_every_fast_path_passes_its_trial_and_stays_near_transformers(tiny_model, family, caplog):
    folder = tiny_model(family, **tiny.WIDE | {"head_dim": 128})
    requests = [Request(prompt(length, length), range(16), 40) for length in (400, 30)]
    engine = generator(folder, workers=LocalGroup("cuda"), precision="bfloat16", backend="builtin")
    assert logprob_error(tiny.plain(folder), requests, engine.generate(requests, Sampling())) < 0.2
    assert "In a trial" not in caplog.text
    engine.close()
