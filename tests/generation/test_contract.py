"""What every engine must do."""

import functools
import json
import math
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.engine import Job
from nemo_rl.generation.interface import Completion, Request, Sampling
from tests import tiny
from tests.generation import harness
from tests.generation.harness import BucketWeights, logprob_error, prompt, tokens, uneven_requests, with_logits

EOS = 2
A, B = tiny.tokenizer().encode("ab")
OFTEN = list(range(3, 40))  # stop tokens that end samples at uneven lengths


TUTORIAL = f"{Path(__file__).parents[2]}/examples/backends/plain_engine.py:PlainEngine"
DENSE = ["llama", "qwen2", "qwen3", "gemma2", "gemma3"]
# Each back end's device, and the families that it runs there.
BACKENDS = {
    "builtin": ("builtin", "cpu", list(tiny.FAMILIES)),
    "tutorial": (TUTORIAL, "cpu", DENSE),
    "vllm": ("vllm", "cpu", DENSE),
    "sglang": ("sglang", "cpu", ["llama", "qwen2", "qwen3", "gemma3"]),
    **{f"{name}-cuda": (name, "cuda", DENSE) for name in ("vllm", "sglang", "trtllm")},
}
NO_FILTERS = ("sglang", "trtllm")
BF16_ONLY = ("sglang-cuda", "trtllm-cuda")


def pytest_generate_tests(metafunc):
    """Every model means another start of a hosted engine, so those take all but Llama in the nightly run."""
    own = metafunc.definition.get_closest_marker("family")
    cases = []
    for name, (_, device, families) in BACKENDS.items():
        if "family" in metafunc.fixturenames:
            chosen = families
        else:
            chosen = [own.args[0]] * (own.args[0] in families) if own else ["llama"]
        for family in chosen:
            marks = [pytest.mark.gpu] * (device == "cuda")
            if name != "builtin":
                marks += [pytest.mark.engines] + [pytest.mark.nightly] * bool(own or family != "llama")
            cases.append(pytest.param((name, family), marks=marks, id=f"{name}-{family}"))
    metafunc.parametrize("case", cases)


@pytest.fixture
def family(case):
    return case[1]


@pytest.fixture
def backend(case):
    return BACKENDS[case[0]][0]


@pytest.fixture
def rounding(case):
    """What is added to a tolerance for an engine that has no fp32."""
    return 0.1 * (case[0] in BF16_ONLY)


@pytest.fixture
def tiny_model(tiny_model, case):
    """CUDA kernels take only the usual head sizes."""
    return functools.partial(tiny_model, head_dim=64) if BACKENDS[case[0]][1] == "cuda" else tiny_model


@pytest.fixture
def warm(backend):
    """For a test that needs a temperature between 0 and 1."""
    if backend == "trtllm":
        pytest.skip("TensorRT-LLM refuses such temperatures")


@pytest.fixture
def generator(case, backend, reused_engines):
    workers, precision = LocalGroup(BACKENDS[case[0]][1]), "bfloat16" if case[0] in BF16_ONLY else "float32"
    return functools.partial(harness.generator, backend=backend, workers=workers, precision=precision)


def samples(engine, count, new_tokens, **sampling):
    return engine.generate([Request([1], range(count), new_tokens)], Sampling(**sampling))[0]


def test_greedy_equals_transformers_generate(generator, rounding, tiny_model, family):
    folder, requests = tiny_model(family), uneven_requests()
    plain = tiny.plain(folder)
    results = generator(folder).generate(requests, Sampling(temperature=0, top_k=1))
    for request, group in zip(requests, tokens(results), strict=True):
        ids = torch.tensor([request.prompt])
        if rounding:  # near ties go either way
            logits = plain(torch.tensor([[*request.prompt, *group[0]]])).logits[0, ids.shape[1] - 1 : -1]
            assert (logits.amax(-1) - logits[range(len(logits)), group[0]]).max() < rounding
            continue
        expected = plain.generate(ids, do_sample=False, max_new_tokens=request.max_new_tokens)
        assert group == [expected[0, ids.shape[1] :].tolist()] * len(request.seeds)
    assert logprob_error(plain, requests, results) < 2e-5 + rounding


def test_sampled_logprobs_after_a_refit_equal_a_plain_forward_pass(generator, rounding, backend, tiny_model, family):
    temperature = 1.0 if backend == "trtllm" else 0.8
    folder, requests = tiny_model(family), uneven_requests()
    newer = tiny.plain(tiny_model(family, seed=1))
    results = generator(folder, BucketWeights(newer), stop_token_ids=OFTEN).generate(requests, Sampling(temperature))
    assert {completion.finish_reason for group in results for completion in group} == {"stop", "length"}
    assert logprob_error(newer, requests, results, temperature) < 2e-5 + rounding


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 2}, [0.5, 0.3]),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15]),
        ({"top_k": 3, "top_p": 0.82}, [0.5, 0.3]),  # top-p counts what top-k left: 0.8 / 0.95 reaches 0.82
    ],
)
def test_tokens_are_drawn_with_the_probabilities_reported(generator, rounding, backend, tiny_model, sampling, expected):
    if (backend in NO_FILTERS and sampling.keys() & {"top_k", "top_p"}) or (backend == "trtllm" and sampling):
        with pytest.raises(UserError, match="reports log-probs before"):
            samples(generator(tiny_model()), 1, 1, **sampling)
        return
    ids = [3, 4, 130, tiny.VOCABULARY - 1]
    weights = with_logits(tiny_model(), dict(zip(ids, map(math.log, [0.5, 0.3, 0.15, 0.05]), strict=True)))
    probs = {token: share / sum(expected) for token, share in zip(ids, expected, strict=False)}
    drawn = samples(generator(tiny_model(), weights), 4000, 2, **sampling)

    pairs = Counter(tuple(completion.token_ids) for completion in drawn)  # pairs, to show that draws are independent
    assert {token for pair in pairs for token in pair} == set(probs)
    for first in probs:
        for second in probs:
            mean = 4000 * probs[first] * probs[second]
            assert abs(pairs[first, second] - mean) < 4 * math.sqrt(mean) + 1
    for completion in drawn[:200]:
        assert completion.logprobs == pytest.approx(
            [math.log(probs[t]) for t in completion.token_ids], abs=1e-5 + rounding
        )


def test_logits_2_and_0_at_temperature_half_give_the_tempered_logprob(generator, rounding, warm, tiny_model):
    drawn = samples(generator(tiny_model(), with_logits(tiny_model(), {A: 2, B: 0})), 8, 1, temperature=0.5)
    assert next(c.logprobs for c in drawn if c.token_ids == [A]) == pytest.approx([-0.01815], abs=1e-5 + rounding)


@pytest.mark.family("gemma2")
def test_a_logit_of_100_under_a_cap_of_30_is_29_92(generator, rounding, warm, tiny_model):
    folder = tiny_model("gemma2", final_logit_softcapping=30.0)
    model = tiny.plain(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight[1] = 1.0  # the prompt's token, which the tied head then gives a logit of 1
    model.model.norm.weight[1:] = -1.0  # Gemma scales by 1 + weight, so only the first feature is read
    model.lm_head.weight[[A, B], 0] = torch.tensor([100.0, 60.0])
    drawn = samples(generator(folder, BucketWeights(model)), 100, 1, temperature=2)
    logprobs = {c.token_ids[0]: c.logprobs[0] for c in drawn}
    assert 2 * (logprobs[A] - logprobs[B]) + 30 * math.tanh(2) == pytest.approx(29.92, abs=0.005 + rounding)


def test_more_than_128_samples_are_decoded_at_once(generator, backend, tiny_model):
    if backend != "vllm":
        pytest.skip("only vLLM's steps can be counted from outside")
    engine = generator(tiny_model())
    process, limit = engine._remote.local._process, ("the test's limit", 60)
    for number in range(200):
        process.call("add", Job(-1 - number, [A], number, 1, Sampling(), [], True, False, 0), limit=limit)
    steps = iter(lambda: process.call("step", limit=limit), None)
    assert len(next(filter(None, steps))) == 200


def test_the_seed_alone_decides_a_sample(generator, tiny_model):
    engine, text = generator(tiny_model(), ignore_eos=True), prompt(5)
    seeds = [0, 1, 2**32, 2**32 + 1, 2**63, 2**64 - 1, -5]
    (together,) = tokens(engine.generate([Request(text, seeds, 8)], Sampling()))
    assert len(set(map(tuple, together))) == len(seeds)

    apart = [Request(text, [seed], 8) for seed in reversed(seeds)]
    results = tokens(engine.generate(uneven_requests() + apart, Sampling()))
    assert [group[0] for group in results[: -len(seeds) - 1 : -1]] == together


def in_pieces(engine, request, size):
    """The request's completions, drawn `size` tokens at a time."""
    drawn = ()
    for limit in range(size, request.max_new_tokens + size, size):
        piece = replace(request, max_new_tokens=min(limit, request.max_new_tokens), drawn=drawn)
        (drawn,) = engine.generate([piece], Sampling())
    return drawn


def test_samples_are_continued_with_the_new_weights_and_those_that_ended_are_kept(generator, rounding, tiny_model):
    engine, newer = generator(tiny_model(), stop_token_ids=OFTEN), tiny.plain(tiny_model(seed=1))
    request = Request(prompt(20), range(12), 4)
    (first,) = engine.generate([request], Sampling())
    engine.load_weights(BucketWeights(newer))
    (whole,) = engine.generate([replace(request, max_new_tokens=9, drawn=first)], Sampling())

    assert {part.finish_reason for part in first} == {"stop", "length"}
    for part, own in zip(first, whole, strict=True):
        if part.finish_reason == "stop":
            assert own == part
            continue
        assert (own.token_ids[:4], own.logprobs[:4]) == (part.token_ids, part.logprobs)
        assert own.token_ids[-1] in (EOS, *OFTEN) if own.finish_reason == "stop" else len(own.token_ids) == 9
        expected = harness.plain_logprobs(newer, request.prompt, own.token_ids)
        assert own.logprobs[4:] == pytest.approx(expected[4:], abs=2e-5 + rounding)
    (again,) = engine.generate([replace(request, max_new_tokens=9, drawn=whole)], Sampling())
    assert list(again) == list(whole)


def test_a_continued_sample_gets_new_noise(generator, tiny_model):
    engine = generator(tiny_model(), with_logits(tiny_model(), {A: 0, B: 0}))
    pairs = Counter(tuple(own.token_ids) for own in in_pieces(engine, Request([1], range(200), 2), 1))
    assert len(pairs) == 4 and all(abs(count - 50) < 25 for count in pairs.values())


@pytest.mark.parametrize("rule", [{"stop_strings": ["abb"]}, {"bad_words": ["abb"]}])
def test_the_built_in_engine_draws_in_pieces_what_it_draws_at_once(generator, backend, tiny_model, rule):
    if backend != "builtin":
        pytest.skip("hosted engines continue a sample with another seed")
    engine = generator(tiny_model(), with_logits(tiny_model(), {A: 0, B: 0}), **rule)
    request = Request([A], range(20), 7)
    (whole,) = engine.generate([request], Sampling())
    assert list(in_pieces(engine, request, 2)) == list(whole)  # every "abb" lies across a seam
    assert any(own.finish_reason == "stop" for own in whole) == ("stop_strings" in rule)


def test_a_repeated_prompt_gives_the_new_weights_logprobs(generator, rounding, tiny_model):
    requests, newer = uneven_requests(), tiny.plain(tiny_model(seed=1))
    engine = generator(tiny_model())
    assert logprob_error(newer, requests, engine.generate(requests, Sampling())) > 0.1
    for model in (newer, tiny.plain(tiny_model(seed=2))):
        engine.load_weights(BucketWeights(model))
        assert logprob_error(model, requests, engine.generate(requests, Sampling())) < 2e-5 + rounding


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors[:-1], "left out 1 .*lm_head.weight"),
        (lambda tensors: [*tensors[:-1], ("head.weight", tensors[-1][1])], "`head.weight`, which is not"),
        (lambda tensors: [*tensors, tensors[0]], "embed_tokens.weight` twice"),
        # Rows that were added to shard the vocabulary must never get a probability.
        (lambda tensors: [*tensors[:-1], ("lm_head.weight", torch.zeros(260, 32))], r"as \[260, 32\]"),
    ],
)
def test_a_faulty_refit_is_an_error_and_leaves_nothing_to_generate_from(generator, tiny_model, spoil, message):
    weights = BucketWeights(tiny.plain(tiny_model()))
    engine = generator(tiny_model(), weights)
    weights.tensors = spoil(weights.tensors)
    with pytest.raises(RunError, match=message):
        engine.load_weights(weights)
    with pytest.raises(RunError, match="no weights"):
        samples(engine, 1, 1)


@pytest.mark.family("llama")
def test_every_end_token_ends_a_sample_and_is_kept(generator, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(eos_token_id=9), tmp_path / "model")
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 11]}))
    ends = {EOS, 9, 10, 11, 12}
    weights = with_logits(tiny_model(), dict.fromkeys(ends, 0.0) | {A: 2.0})
    drawn = samples(generator(str(folder), weights, stop_token_ids=[12]), 100, 3)

    assert {c.token_ids[-1] for c in drawn if c.finish_reason == "stop"} == ends
    assert {tuple(c.token_ids) for c in drawn if c.finish_reason == "length"} == {(A, A, A)}
    assert {token for c in drawn for token in c.token_ids[:-1]} == {A}
    assert all(len(c.logprobs) == len(c.token_ids) for c in drawn)


def test_ignore_eos_goes_on_past_the_end_token(generator, tiny_model):
    (drawn,) = samples(generator(tiny_model(), with_logits(tiny_model(), {EOS: 0}), ignore_eos=True), 1, 4)
    assert (drawn.token_ids, drawn.finish_reason) == ([EOS] * 4, "length")


@pytest.mark.family("llama")
def test_a_stop_string_ends_a_sample_across_tokens_and_ids_that_the_tokenizer_lacks(generator, tiny_model):
    folder, tokenizer, stops = tiny_model(vocab_size=300), tiny.tokenizer(), ["abb", "éa"]
    weights = with_logits(folder, dict.fromkeys([A, B, *tokenizer.encode("é"), 299], 0.0))
    free = samples(generator(folder, weights), 100, 30)
    stopped = samples(generator(folder, weights, stop_strings=stops), 100, 30)

    found = Counter()
    for whole, cut in zip(free, stopped, strict=True):
        texts = [tokenizer.decode([t for t in whole.token_ids[:n] if t != 299]) for n in range(31)]
        end, stop = next(((n, s) for n, text in enumerate(texts) for s in stops if s in text), (30, None))
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:end], "stop" if stop else "length")
        found[stop] += 1
    assert set(found) == {*stops, None}
    assert any(299 in c.token_ids[-3:] for c in stopped if c.finish_reason == "stop")


def test_a_stop_string_in_the_prompt_ends_nothing(generator, tiny_model):
    engine = generator(tiny_model(), with_logits(tiny_model(), {B: 0}), stop_strings=["ab"])
    assert tokens(engine.generate([Request([A, B, A], [0], 3)], Sampling())) == [[[B, B, B]]]


def test_bad_words_are_never_drawn_and_the_other_tokens_share_their_probability(
    generator, rounding, backend, tiny_model
):
    if backend not in ("builtin", "vllm"):
        with pytest.raises(UserError, match=r"bad_words=null"):
            generator(tiny_model(), bad_words=["ab"])
        return
    C, D = tiny.tokenizer().encode("cd")
    weights = with_logits(tiny_model(), {A: math.log(0.3), B: math.log(0.2), C: math.log(0.1), D: math.log(0.4)})
    engine = generator(tiny_model(), weights, bad_words=["ab", "d", "cca"])
    # The prompt's last token starts no word.
    (drawn,) = engine.generate([Request([A], range(400), 3)], Sampling())
    texts = [tiny.tokenizer().decode(completion.token_ids) for completion in drawn]
    assert set(texts) == {text for text in map("".join, product("abc", repeat=3)) if "ab" not in text} - {"cca"}
    chances = {text: math.exp(sum(completion.logprobs)) for text, completion in zip(texts, drawn, strict=True)}
    for text, chance in {"aac": 3 / 6 * 3 / 4 * 1 / 4, "bbb": (2 / 6) ** 3, "ccb": 1 / 6 * 1 / 6 * 2 / 3}.items():
        assert chances[text] == pytest.approx(chance, rel=1e-4 + rounding)
    assert samples(engine, 1, 2, temperature=0)[0].token_ids == [A, A]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_p": 0.5}])
@pytest.mark.parametrize("logit", [math.nan, math.inf])
def test_non_finite_logits_are_an_error(generator, backend, tiny_model, logit, sampling):
    sampling = {} if backend in NO_FILTERS and "top_p" in sampling else sampling
    with pytest.raises(RunError, match="non-finite logits"):
        samples(generator(tiny_model(), with_logits(tiny_model(), {A: 0, B: logit})), 2, 2, **sampling)


def test_a_sleeping_engine_says_whether_it_needs_a_refit(generator, rounding, tiny_model):
    engine, newer, requests = generator(tiny_model()), tiny.plain(tiny_model(seed=1)), uneven_requests()
    if engine.sleep():
        with pytest.raises(RunError, match="no weights"):
            samples(engine, 1, 1)
    else:
        assert (
            logprob_error(tiny.plain(tiny_model()), requests, engine.generate(requests, Sampling())) < 2e-5 + rounding
        )
    engine.load_weights(BucketWeights(newer))
    assert logprob_error(newer, requests, engine.generate(requests, Sampling())) < 2e-5 + rounding


def test_calls_from_several_threads_give_what_each_gives_alone(generator, tiny_model):
    engine = generator(tiny_model(), asynchrony={"enabled": True})
    calls = [([request], Sampling(index % 2)) for index, request in enumerate(uneven_requests())]
    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(lambda call: tokens(engine.generate(*call)), calls))
    assert together == [tokens(engine.generate(*call)) for call in calls]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_refit_in_flight_reaches_the_samples_under_way(
    generator, rounding, backend, tiny_model, monkeypatch, recompute
):
    if backend == "trtllm" and not recompute:
        pytest.skip("TensorRT-LLM lets its samples finish first")
    mode = {"enabled": True, "in_flight_weight_updates": True, "recompute_kv_cache_after_weight_updates": recompute}
    old, new = tiny.plain(tiny_model()), tiny.plain(tiny_model(seed=1))
    engine = generator(tiny_model(), BucketWeights(old), asynchrony=mode, ignore_eos=True)
    advance, weights = engine._advance, [BucketWeights(new)]

    def advance_then_refit():  # as another thread would, but at a known moment
        advance()
        if weights:
            engine._refit(weights.pop())

    monkeypatch.setattr(engine, "_advance", advance_then_refit)
    text = prompt(40)
    drawn = engine.generate([Request(text, range(4), 400)], Sampling())[0][0]
    errors = {
        model: (torch.tensor(harness.plain_logprobs(model, text, drawn.token_ids)) - torch.tensor(drawn.logprobs)).abs()
        for model in (old, new)
    }
    switch = int((errors[old] > 1e-4 + rounding).nonzero()[0])
    assert len(drawn.token_ids) == 400
    assert errors[new][switch:].mean() < errors[old][switch:].mean()
    if recompute:
        assert errors[new][switch:].max() < 2e-5 + rounding
    # The old weights' keys and values are still cached, but no new sample may read them.
    again = [Request(text, [0], 4)]
    assert logprob_error(new, again, engine.generate(again, Sampling())) < 2e-5 + rounding


def test_no_requests_and_no_seeds_give_no_completions(generator, tiny_model):
    engine = generator(tiny_model())
    assert engine.generate([], Sampling()) == []
    assert list(map(len, engine.generate([Request([A], [], 2), Request([A], [0], 2)], Sampling()))) == [0, 1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request([], [0], 4), "no tokens"),
        (Request([A], [0], 0), "no room"),
        (Request([A, tiny.VOCABULARY], [0], 4), "token id 259"),
        (Request([A, -1], [0], 4), "token id -1"),
        (Request([A], [0, 1], 4, drawn=[Completion([B], [0.0], "length")]), "2 seeds and 1 samples"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused(generator, tiny_model, bad, message):
    with pytest.raises(UserError, match=message):
        generator(tiny_model()).generate([bad], Sampling())


def test_a_stop_token_outside_the_vocabulary_is_refused(generator, tiny_model):
    with pytest.raises(UserError, match="stop_token_ids has 259"):
        generator(tiny_model(), stop_token_ids=[tiny.VOCABULARY])
