"""The CPU's own kernels, which only layers as wide as a real model's reach."""

from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.kernels import cpu, matmul
from nemo_rl.kernels.attention.blocks import AttentionSpan, TokenShard
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.cpu import attention, pointwise
from nemo_rl.parallel.ring_attention import RingAttention
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.generation.harness import generator, logprob_error, prompt
from tests.kernels.test_attention import assert_agrees
from tests.kernels.test_matmul import pytestmark  # noqa: F401
from tests.training import oracle

THREADS = st.integers(1, 5)


@pytest.fixture
def called(monkeypatch):
    counts, call = Counter(), cpu.call
    monkeypatch.setattr(cpu, "call", lambda name, *rest: counts.update([name]) or call(name, *rest))
    return counts


def on(threads):
    return mock.patch.object(torch, "get_num_threads", lambda: threads)


def assert_same(ours, plain, *inputs):
    """Outputs and gradients, against `plain` in float64."""
    found = []
    for function, dtype in ((ours, torch.float32), (plain, torch.float64)):
        own = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*own)
        weights = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(output, own, weights.permute(*reversed(range(output.dim()))).to(dtype))
        found.append([x.double() for x in (output, *grads)])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@settings(max_examples=25)
@given(
    groups=st.lists(
        st.tuples(st.integers(3, 110), st.lists(st.integers(1, 60), min_size=1, max_size=3)), min_size=1, max_size=2
    ),
    window=st.none() | st.integers(20, 150),
    heads=st.sampled_from([2, 4, 6, 14]),
    size=st.sampled_from([32, 96]),
    trunk=st.integers(0, 2),
    threads=THREADS,
)
def test_a_row_attends_as_each_sample_would_alone(groups, window, heads, size, trunk, threads):
    with on(threads), mock.patch.object(attention, "backward", wraps=attention.backward) as backward:
        assert_agrees(groups, AttentionSpec(0, size**-0.5, window), size=size, heads=heads, trunk=trunk)
    assert backward.called


def test_attention_takes_scores_far_apart_and_passes_a_nan_on():
    query, key, value = draw(1, 1, 2, 32) * 300, draw(1, 1, 100, 32), draw(1, 1, 100, 32).flip(2)
    query[0, 0, 1, 0] = torch.nan
    output, lse = torch.zeros(1, 1, 2, 32), torch.full((1, 1, 2), -torch.inf)
    attention.forward(query, key, value, output, lse, attention.table([(0, 2, 0, 0, 100, False)]), 1.0)
    torch.testing.assert_close(output, (query @ key.mT).softmax(-1) @ value, equal_nan=True)
    assert output[0, 0].isnan().all(-1).tolist() == [False, True]


@settings(max_examples=15)
@given(rows=st.integers(1, 70), threads=THREADS, scale=st.sampled_from([1e-2, 1, 100]))
def test_the_norm_the_gate_and_the_rotation_equal_their_definitions(rows, threads, scale):
    x, cos, sin = draw(144, rows).T * scale, draw(2, rows, 64), draw(2, rows, 64).flip(0)
    with on(threads):
        assert_same(lambda x, w: pointwise.norm(x, w, 0.1), lambda x, w: torch.rms_norm(x, [144], w, 0.1), x, draw(144))
        assert_same(pointwise.gated, lambda gate, up: gate * gate.sigmoid() * up, x, draw(rows, 144).flip(1))
        assert_same(
            lambda x: pointwise.rotate(x, cos, sin),
            lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0],
            draw(2, 3, rows, 64),
        )


def test_a_gradient_that_a_collective_delivers_is_waited_for():
    x, angles = draw(1, 1, 5, 128).requires_grad_(), draw(1, 5, 128)
    ring = RingAttention([AttentionSpan(range(5), range(5))], [TokenShard(range(5), range(5))], None, x.device)
    outputs = pointwise.norm(x, draw(128), 0.1), pointwise.gated(x, x), pointwise.rotate(x, angles, angles)
    for output in (*outputs, ring.attend(x, x, x, AttentionSpec(0, 0.1))):
        grads = (grad := draw(1, 1, 5, 128).flip(2)), AsyncCollectiveTensor(grad)
        assert torch.equal(*(torch.autograd.grad(output, x, own, retain_graph=True)[0] for own in grads))


@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("qwen3", True)])
def test_a_wide_model_has_the_gradients_of_transformers(tiny_model, called, monkeypatch, family, checkpointing):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(matmul, "ALL_SHAPES", True)
    model = tiny.plain(folder := tiny_model(family, **tiny.WIDE))
    batch, loss, expected = oracle.task("grpo", model)
    config = oracle.policy_config(folder, dtensor_cfg={"activation_checkpointing": checkpointing})
    (trainer := build_trainer(config, LocalGroup("cpu"))).backward(batch, loss)
    assert {"attend", "multiply", "rotate", "norm", "norm_backward", "gated", "gated_backward"} <= called.keys()
    before, expected = called.total(), oracle.gradients(model, expected(model, batch))
    assert called.total() == before, "transformers' own model is left as it was"
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 1e-5


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_wide_model_samples_with_the_logprobs_of_transformers(tiny_model, called, family):
    """Samples end and join at uneven steps, so that a group's rows are scattered. Gemma's window leaves the prompt."""
    folder = tiny_model(family, **tiny.WIDE)
    requests = [Request(prompt(length, length), range(length, length + 5), 14) for length in (70, 3, 9)]
    engine = generator(folder, stop_token_ids=list(range(3, 30)), builtin_cfg={"max_batch_size": 8})
    assert logprob_error(tiny.plain(folder), requests, engine.generate(requests, Sampling())) < 2e-5
    assert called["attend_pages"] > 4 * 14, "more than the trial and the prompts need"
