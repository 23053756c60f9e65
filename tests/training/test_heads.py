import itertools
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.kernels.filtering import cutoff
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training.heads import logprobs
from nemo_rl.training.heads.logprobs import Vocabulary, token_logprobs


def logprobs_of(logits, target, softcap=None, **head):
    weight = torch.tensor(logits)[:, None]
    vocabulary = Vocabulary(len(logits), softcap=softcap)
    outputs = token_logprobs(torch.ones(1, 1), weight, None, torch.tensor([target]), vocabulary, TokenLogprobs(**head))
    return outputs["logprobs"].item(), outputs["unfiltered_logprobs"].item()


def test_logits_2_and_0_at_temperature_half():
    assert logprobs_of([2.0, 0.0], 0, temperature=0.5) == pytest.approx((-0.01815, -0.01815), abs=1e-5)


@pytest.mark.parametrize("head", [{"top_k": 2}, {"top_p": 0.7}])
@pytest.mark.parametrize(("target", "filtered", "unfiltered"), [(0, 0.625, 0.5), (2, 0.2, 0.2)])
def test_a_filter_renormalises_and_always_keeps_the_target(head, target, filtered, unfiltered):
    found = logprobs_of([math.log(p) for p in (0.5, 0.3, 0.2)], target, **head)
    assert [math.exp(value) for value in found] == pytest.approx([filtered, unfiltered])


def test_a_logit_of_100_under_a_cap_of_30_is_29_92():
    assert logprobs_of([100.0, 0.0], 1, softcap=30)[0] == pytest.approx(-29.92, abs=5e-3)


@given(
    seed=st.integers(0, 99),
    tokens=st.integers(0, 9),
    chunk=st.integers(1, 10),
    softcap=st.sampled_from([None, 2.0]),
    factor=st.sampled_from([1.0, 0.5]),
    head=st.builds(
        TokenLogprobs, st.sampled_from([1.0, 0.7]), st.sampled_from([None, 3, 99]), st.sampled_from([1.0, 0.8])
    ),
)
def test_values_and_gradients_equal_dense_logits(seed, tokens, chunk, softcap, factor, head):
    draw = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(shape, generator=draw, requires_grad=True) for shape in [(tokens, 4), (11, 4), (11,)]]
    targets, weights = torch.randint(11, (tokens,), generator=draw), torch.randn(2, tokens, generator=draw)
    ours = torch.stack([*token_logprobs(*inputs, targets, Vocabulary(11, factor, softcap, chunk), head).values()])

    logits = (inputs[0] @ inputs[1].T + inputs[2]) * factor
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / head.temperature
    kept = TopPLogitsWarper(head.top_p)(None, TopKLogitsWarper(head.top_k or 11)(None, logits.detach())).isfinite()
    kept[torch.arange(tokens), targets] = True
    dense = torch.stack(
        [z.log_softmax(-1)[torch.arange(tokens), targets] for z in (logits.where(kept, -math.inf), logits)]
    )
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), inputs) for x in (ours, dense)))


@pytest.mark.parametrize("spread", [0.1, 10.0])
def test_top_p_is_right_whether_few_or_most_of_a_large_vocabulary_are_kept(spread):
    logits = spread * torch.randn(3, 5000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(logits >= cutoff(logits, None, 0.9), TopPLogitsWarper(0.9)(None, logits).isfinite())


def test_one_chunk_of_logits_is_all_that_lives_until_the_backward_pass(monkeypatch):
    made, logits_of = weakref.WeakValueDictionary(), logprobs.logits_of
    numbers = itertools.count()
    monkeypatch.setattr(logprobs, "logits_of", lambda *a: made.setdefault(next(numbers), logits_of(*a)))
    hidden, weight = torch.randn(64, 4, requires_grad=True), torch.randn(500, 4, requires_grad=True)
    targets, vocabulary = torch.zeros(64, dtype=torch.long), Vocabulary(500, chunk_tokens=24)
    total = token_logprobs(hidden, weight, None, targets, vocabulary, TokenLogprobs())["logprobs"].sum()
    assert [logits.shape for logits in made.values()] == [(24, 500)]
    total.backward()
    assert (len(made), next(numbers)) == (0, 3 + 2)
