"""`kernels.sampling.draw` in Triton. It reads the logits once, and draws the same tokens from the same noise."""

# Triton reads a kernel's annotations as its signature, and its values are not Python's.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportCallIssue=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels import sampling

_GOLDEN, _MIX_1, _MIX_2 = (tl.constexpr(n % 2**64) for n in (sampling.GOLDEN, sampling.MIX_1, sampling.MIX_2))
_BLOCKS_AT_ONCE = 8


@triton.jit
def _tempered(Logits, Temperatures, sample, token, there, VOCABULARY: tl.constexpr):
    temperature = tl.load(Temperatures + sample)
    logits = tl.load(Logits + sample.to(tl.int64) * VOCABULARY + token, there & (token < VOCABULARY), -float("inf"))
    return logits.to(tl.float32) / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _summarise_blocks(
    Logits, Temperatures, Tops, Sums, VOCABULARY: tl.constexpr, SIDE: tl.constexpr, WIDTH: tl.constexpr, B: tl.constexpr
):
    """Each block's largest logit, and the sum of exp(logit - that)."""
    sample, block, i = tl.program_id(0), tl.program_id(1) * B + tl.arange(0, B), tl.arange(0, WIDTH)[None, :]
    logits = _tempered(Logits, Temperatures, sample, block[:, None] * SIDE + i, i < SIDE, VOCABULARY)
    top = tl.max(logits, 1)
    total = tl.sum(tl.exp(logits - tl.where(top == -float("inf"), 0.0, top)[:, None]), 1)
    tl.store(Tops + sample * SIDE + block, top, block < SIDE)
    tl.store(Sums + sample * SIDE + block, total, block < SIDE)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


@triton.jit
def _pick(probs, key, counters, greedy):
    """The argmax of probability / Exp(1) noise."""
    bits = _mix(key + counters.to(tl.uint64) * _GOLDEN)
    noise = -tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52)
    return tl.argmax(probs.to(tl.float64) / tl.where(greedy, 1.0, noise), 0)


@triton.jit
def _draw(
    Logits,
    Temperatures,
    Seeds,
    Indices,
    Tops,
    Sums,
    Tokens,
    Logprobs,
    VOCABULARY: tl.constexpr,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    sample, i = tl.program_id(0), tl.arange(0, WIDTH)
    seed, index = tl.load(Seeds + sample).to(tl.uint64), tl.load(Indices + sample).to(tl.uint64)
    key, greedy = _mix(_mix(seed + _GOLDEN) + index * _GOLDEN), tl.load(Temperatures + sample) == 0
    tops = tl.load(Tops + sample * SIDE + i, i < SIDE, -float("inf"))
    top = tl.max(tops)
    peaks = tl.exp(tops - top)
    masses = peaks * tl.load(Sums + sample * SIDE + i, i < SIDE, 0.0)
    block = _pick(tl.where(greedy, peaks, masses), key, 1 + i, greedy)
    logits = _tempered(Logits, Temperatures, sample, block * SIDE + i, i < SIDE, VOCABULARY) - top
    within = _pick(tl.exp(logits), key, 1 + SIDE + i, greedy)
    tl.store(Tokens + sample, tl.minimum(block * SIDE + within, VOCABULARY - 1))
    tl.store(Logprobs + sample, tl.sum(tl.where(i == within, logits, 0.0)) - tl.log(tl.sum(masses)))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    (samples, vocabulary), logits = logits.shape, logits.contiguous()
    side = sampling.block_size(vocabulary)
    sizes = vocabulary, side, triton.next_power_of_2(side)
    tops, sums = (logits.new_empty(samples, side, dtype=torch.float32) for _ in range(2))
    tokens, logprobs = seeds.new_empty(samples), tops.new_empty(samples)
    grid = samples, triton.cdiv(side, _BLOCKS_AT_ONCE)
    _summarise_blocks[grid](logits, temperatures, tops, sums, *sizes, _BLOCKS_AT_ONCE)
    _draw[(samples,)](logits, temperatures, seeds, indices, tops, sums, tokens, logprobs, *sizes)
    return tokens, logprobs
