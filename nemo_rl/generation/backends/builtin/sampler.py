"""Draws tokens from logits. A draw's randomness is a hash of the sample's seed and the token's index."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.errors import RunError
from nemo_rl.generation.interface import NOT_FINITE, Sampling
from nemo_rl.models.filtering import cutoff

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def draw(
    logits: Tensor, sampling: Sampling, seeds: Sequence[int], indices: Sequence[int]
) -> tuple[list[int], list[float]]:
    """One token and its log-prob for each seed, from [seeds, vocabulary] logits or from one row that all share."""
    logits = logits.float() / (sampling.temperature or 1.0)
    if not logits.amax(-1).isfinite().all():  # a lone -inf is only a token that cannot be drawn
        raise RunError(NOT_FINITE)
    if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        logits.masked_fill_(logits < cutoff(logits, sampling.top_k, sampling.top_p), -math.inf)
    logprobs = logits.log_softmax(-1)
    tokens = _race(logprobs.exp(), seeds, indices) if sampling.temperature else logits.argmax(-1).expand(len(seeds))
    return tokens.tolist(), logprobs.expand(len(seeds), -1).gather(-1, tokens[:, None])[:, 0].tolist()


def _race(probs: Tensor, seeds: Sequence[int], indices: Sequence[int]) -> Tensor:
    """The argmax of probability / Exp(1) noise is an exact sample. One race picks a block of the vocabulary and a
    second a token in it, which takes 2 sqrt(vocabulary) random numbers instead of one for each token.

    Inverting the CDF would take only one, but the rounding that differs between batch shapes shifts the CDF by more
    than a rare token is wide. A race changes only on a near tie.
    """
    rows, side = len(seeds), math.isqrt(probs.shape[-1] - 1) + 1
    blocks = pad(probs, (0, side * side - probs.shape[-1])).view(-1, side, side)
    noise = torch.from_numpy(_exponentials(seeds, indices, 2 * side)).to(probs.device)
    block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
    within = blocks.expand(rows, -1, -1)[torch.arange(rows, device=probs.device), block]
    return block * side + (within / noise[:, side:]).argmax(-1)


def _exponentials(seeds: Sequence[int], indices: Sequence[int], count: int) -> np.ndarray:
    """[seeds, count] positive, finite Exp(1) variates, the same on every device."""
    keys = _mix(np.array([int(seed) % 2**64 for seed in seeds], dtype=np.uint64) + _GOLDEN)
    keys = _mix(keys + np.array(indices, dtype=np.uint64) * _GOLDEN)
    bits = _mix(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
