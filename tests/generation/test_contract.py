"""What every engine must do."""

import functools
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import BACKENDS
from tests import tiny
from tests.generation import harness
from tests.generation.harness import BucketWeights, logprob_error, prompt, tokens, uneven_requests, with_logits

EOS = 2
A, B = tiny.tokenizer().encode("ab")
OFTEN = list(range(3, 40))  # stop tokens that end samples at uneven lengths


@pytest.fixture(params=sorted(BACKENDS))
def generator(request):
    return functools.partial(harness.generator, backend=request.param)


def samples(engine, count, new_tokens, **sampling):
    return engine.generate([Request([1], range(count), new_tokens)], Sampling(**sampling))[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_equals_transformers_generate(generator, tiny_model, family):
    folder, requests = tiny_model(family), uneven_requests()
    plain = tiny.plain(folder)
    results = generator(folder).generate(requests, Sampling(temperature=0, top_k=1))
    for request, group in zip(requests, tokens(results), strict=True):
        ids = torch.tensor([request.prompt])
        expected = plain.generate(ids, do_sample=False, max_new_tokens=request.max_new_tokens)
        assert group == [expected[0, ids.shape[1] :].tolist()] * len(request.seeds)
    assert logprob_error(plain, requests, results) < 2e-5


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampled_logprobs_after_a_refit_equal_a_plain_forward_pass(generator, tiny_model, family):
    folder, requests = tiny_model(family), uneven_requests()
    newer = tiny.plain(tiny_model(family, seed=1))
    results = generator(folder, BucketWeights(newer), stop_token_ids=OFTEN).generate(requests, Sampling(0.8))
    assert {completion.finish_reason for group in results for completion in group} == {"stop", "length"}
    assert logprob_error(newer, requests, results, 0.8) < 2e-5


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
def test_tokens_are_drawn_with_the_probabilities_reported(generator, tiny_model, sampling, expected):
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
        assert completion.logprobs == pytest.approx([math.log(probs[t]) for t in completion.token_ids], abs=1e-5)


def test_logits_2_and_0_at_temperature_half_give_the_tempered_logprob(generator, tiny_model):
    drawn = samples(generator(tiny_model(), with_logits(tiny_model(), {A: 2, B: 0})), 8, 1, temperature=0.5)
    assert next(c.logprobs for c in drawn if c.token_ids == [A]) == pytest.approx([-0.01815], abs=1e-5)


def test_a_logit_of_100_under_a_cap_of_30_is_29_92(generator, tiny_model):
    folder = tiny_model("gemma2", final_logit_softcapping=30.0, tie_word_embeddings=False)
    model = tiny.plain(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.fill_(1000.0)
    model.lm_head.weight[A, 0] = 100.0
    drawn = samples(generator(folder, BucketWeights(model)), 100, 1, temperature=10)
    best, other = max(c.logprobs[0] for c in drawn), min(c.logprobs[0] for c in drawn)
    assert 10 * (best - other) == pytest.approx(29.92, abs=0.005)


def test_the_seed_alone_decides_a_sample(generator, tiny_model):
    engine, text = generator(tiny_model(), ignore_eos=True), prompt(5)
    seeds = [0, 1, 2**32, 2**32 + 1, 2**63, 2**64 - 1, -5]
    (together,) = tokens(engine.generate([Request(text, seeds, 8)], Sampling()))
    assert len(set(map(tuple, together))) == len(seeds)

    apart = [Request(text, [seed], 8) for seed in reversed(seeds)]
    results = tokens(engine.generate(uneven_requests() + apart, Sampling()))
    assert [group[0] for group in results[: -len(seeds) - 1 : -1]] == together


def test_a_repeated_prompt_gives_the_new_weights_logprobs(generator, tiny_model):
    requests, newer = uneven_requests(), tiny.plain(tiny_model(seed=1))
    engine = generator(tiny_model())
    assert logprob_error(newer, requests, engine.generate(requests, Sampling())) > 0.1
    for model in (newer, tiny.plain(tiny_model(seed=2))):
        engine.load_weights(BucketWeights(model))
        assert logprob_error(model, requests, engine.generate(requests, Sampling())) < 2e-5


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


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_p": 0.5}])
@pytest.mark.parametrize("logit", [math.nan, math.inf])
def test_non_finite_logits_are_an_error(generator, tiny_model, logit, sampling):
    with pytest.raises(RunError, match="non-finite logits"):
        samples(generator(tiny_model(), with_logits(tiny_model(), {A: 0, B: logit})), 2, 2, **sampling)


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
    ],
)
def test_a_request_that_cannot_be_served_is_refused(generator, tiny_model, bad, message):
    with pytest.raises(UserError, match=message):
        generator(tiny_model()).generate([bad], Sampling())


def test_a_stop_token_outside_the_vocabulary_is_refused(generator, tiny_model):
    with pytest.raises(UserError, match="stop_token_ids has 259"):
        generator(tiny_model(), stop_token_ids=[tiny.VOCABULARY])
