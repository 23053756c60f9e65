"""Each Triton kernel against plain torch: on a GPU, and under Triton's interpreter on a CPU.

The interpreter must be chosen before Triton is imported, so one test runs the others in a process of their own.
"""

import math
import os
import subprocess
import sys

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from nemo_rl.generation.engines.builtin import fast_paths
from nemo_rl.generation.engines.builtin.forward import FusedForward, ModuleForward
from nemo_rl.generation.engines.builtin.replica import Replica
from nemo_rl.kernels import paged_attention, sampling
from nemo_rl.kernels.cuda import layers
from nemo_rl.kernels.cuda import paged_attention as cuda_attention
from nemo_rl.kernels.cuda import sampling as cuda_sampling
from nemo_rl.kernels.paged_attention import PAGE_SIZE
from tests import tiny
from tests.generation.engines.runners import generate, parts
from tests.kernels.paged import SHAPES, Case, empty_cache
from tests.models import test_frozen
from tests.training import oracle

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_device = (lambda test: test) if INTERPRETED else pytest.mark.gpu


@pytest.mark.skipif(INTERPRETED, reason="it starts the others")
def test_the_kernels_equal_their_references_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore", __file__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    assert " passed, 1 skipped" in result.stdout


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@on_device
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_stores_and_reads_pages_as_dense_attention_would(shape, monkeypatch):
    monkeypatch.setattr(cuda_attention, "_MOST_PROGRAMS", 3)  # so that each takes several tiles
    case = Case(SHAPES[shape], DEVICE)
    for batch, tokens in (case.prefill(), case.decode()):
        cuda_attention.store(*case.new_keys(tokens), case.cache, batch)
        arguments = case.queries(tokens), case.cache, batch, case.scale, case.softcap
        result = cuda_attention.attend(*arguments)
        torch.testing.assert_close(result, paged_attention.attend(*arguments), rtol=0, atol=1e-5)
        torch.testing.assert_close(result, case.expected(tokens), rtol=0, atol=1e-5)


@on_device
def test_a_samples_attention_has_the_same_bits_alone_and_in_its_group():
    case, results = Case(SHAPES["window"], DEVICE), []
    case.fill()
    for sequences in ([0, 1, 2], [1]):
        batch, tokens = case.decode(sequences)
        results.append(cuda_attention.attend(case.queries(tokens), case.cache, batch, case.scale, None))
    assert torch.equal(results[0][1], results[1][0])


@on_device
@pytest.mark.parametrize("vocabulary", [7, 259, 5000])
def test_the_draw_is_the_plain_one(vocabulary):
    logits = 3 * random(12, vocabulary)
    logits[3, : vocabulary // 2] = -math.inf
    logits[4] = 0  # greedy takes the first of equals
    temperatures = torch.tensor([1, 0.7, 2, 1, 0, 0] * 2, device=DEVICE)
    seeds = torch.tensor([sampling.as_int64(7**power) for power in range(20, 32)], device=DEVICE)
    arguments = logits, temperatures, seeds, torch.arange(12, device=DEVICE) * 1000
    (tokens, logprobs), expected = cuda_sampling.draw(*arguments), sampling.draw(*arguments)
    assert tokens.tolist() == expected[0].tolist()
    torch.testing.assert_close(logprobs, expected[1], rtol=0, atol=1e-5)


@on_device
def test_logits_that_are_not_finite_give_nan_and_a_token_of_the_vocabulary():
    logits = random(4, 259)
    logits[0, 100], logits[1, 258], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    ones = torch.ones(4, device=DEVICE)
    for draw in (cuda_sampling.draw, sampling.draw):
        tokens, logprobs = draw(logits, ones, ones.long(), ones.long())
        assert logprobs.isnan().all()
        assert ((tokens >= 0) & (tokens < 259)).all()


def norm_of(size, seed):
    norm = LlamaRMSNorm(size, eps=1e-2).to(DEVICE).requires_grad_(False)
    norm.weight.copy_(random(size, seed=seed))
    return norm


@on_device
def test_the_norm_and_the_gate_are_llamas():
    norm, (residual, update) = norm_of(48, 1), random(2, 5, 48)
    torch.testing.assert_close(layers.add_rms_norm(residual, None, norm.weight, 1e-2), norm(residual))
    total = residual + update
    torch.testing.assert_close(layers.add_rms_norm(residual, update, norm.weight, 1e-2), norm(total))
    torch.testing.assert_close(residual, total)
    gate, up = (both := random(3, 2 * 1100)).chunk(2, 1)
    torch.testing.assert_close(layers.swiglu(both), torch.nn.functional.silu(gate) * up)


@on_device
@pytest.mark.parametrize("normed", [False, True])
def test_the_rotation_is_llamas_and_reaches_the_right_slots(normed):
    heads, kv_heads, size = 6, 2, 24
    qkv, angles = random(3, (heads + 2 * kv_heads) * size), random(3, size // 2, seed=1).repeat(1, 2)
    query, key, value = qkv.view(3, -1, size).split([heads, kv_heads, kv_heads], 1)
    norms = None
    if normed:
        query_norm, key_norm = norm_of(size, 2), norm_of(size, 3)
        query, key, norms = query_norm(query), key_norm(key), (query_norm.weight, key_norm.weight, 1e-2)
    query, key = apply_rotary_pos_emb(query, key, angles.cos(), angles.sin())
    cache, slots = empty_cache(4, kv_heads, size, size, DEVICE), torch.tensor([17, 63, 32], device=DEVICE).int()

    torch.testing.assert_close(layers.rotate_and_store(qkv, (angles.cos(), angles.sin()), norms, cache, slots), query)
    for pages, expected in ((cache.keys, key), (cache.values, value)):
        torch.testing.assert_close(pages[slots // PAGE_SIZE, :, slots % PAGE_SIZE], expected)
        assert pages.isfinite().sum() == expected.numel()


@on_device
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2"])
def test_the_engine_on_these_kernels_samples_with_the_logprobs_of_transformers(tiny_model, family):
    """Its trials pass too. Gemma runs transformers' modules, and the others run fused."""
    model, cache, limits = parts(folder := tiny_model(family), DEVICE)
    kernels, fused = fast_paths.triton_kernels(), FusedForward.takes(model)
    forward, trial = (FusedForward if fused else ModuleForward)(model), fast_paths._Trial(model, cache, limits)
    if family == "qwen3":
        for fast, plain in (*trial.kernels(kernels), *trial.layers(forward, kernels)):
            torch.testing.assert_close(fast, plain, rtol=0, atol=1e-5)
    assert fused == (family != "gemma2")
    assert generate(model, cache, limits, forward, kernels, tiny.plain(folder)) < 2e-5


@on_device
def test_the_fused_layers_apply_an_adapter_to_a_shared_base_in_nf4(tiny_model):
    _, cache, limits = parts(folder := tiny_model("qwen2"), DEVICE)
    trainer, merged = test_frozen.trainer_of(folder, "nf4"), tiny.plain(folder)
    merged.load_state_dict(oracle.gathered(trainer, "refit"), strict=False)  # the head is tied
    weights = trainer.weights().unmerged()
    replica = Replica(merged.config, torch.float32, cache.device, (weights.config, weights.storage), weights.shared)
    replica.load(oracle.gathered(trainer, "adapter"))
    forward, kernels = FusedForward(replica.model), fast_paths.triton_kernels()
    assert generate(replica.model, cache, limits, forward, kernels, merged) < 2e-5
