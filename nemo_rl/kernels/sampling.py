"""Gumbel-max sampling in plain torch. A draw's noise is a hash of the sample's seed and the token's index."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def as_int64(number: int) -> int:
    """The signed integer that has the same low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


# The constants of SplitMix64 (Steele et al., 2014).
GOLDEN, MIX_1, MIX_2 = map(as_int64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def block_size(vocabulary: int) -> int:
    """The vocabulary is cut into at most this many blocks of this many tokens."""
    return math.isqrt(vocabulary - 1) + 1


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """One token and its fp32 log-prob for each row of [samples, vocabulary] logits. The other tensors are [samples].

    Temperature 0 takes the likeliest token, and gives its log-prob at temperature 1. A row with a NaN or +inf gets a
    log-prob of NaN, and still a token of the vocabulary.

    The argmax of probability / Exp(1) noise is an exact sample. One argmax picks a block of the vocabulary and a second
    a token in it, which takes 2 sqrt(vocabulary) random numbers instead of one for each token. Inverting the CDF would
    take only one, but the rounding that differs between batch shapes would then change the token far more often.
    """
    samples, vocabulary = logits.shape
    side, greedy = block_size(vocabulary), temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    blocks = pad(logprobs.exp(), (0, side * side - vocabulary)).view(samples, side, side)
    noise = _exponentials(seeds, indices, 2 * side).masked_fill(greedy[:, None], 1)
    block = (blocks.amax(-1).where(greedy[:, None], blocks.sum(-1)) / noise[:, :side]).argmax(-1)
    within = blocks[torch.arange(samples, device=logits.device), block]
    tokens = (block * side + (within / noise[:, side:]).argmax(-1)).clamp(max=vocabulary - 1)
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0]


def _exponentials(seeds: Tensor, indices: Tensor, count: int) -> Tensor:
    """[samples, count] positive, finite Exp(1) variates in float64, the same on every device."""
    keys = _mix(_mix(seeds + GOLDEN) + indices * GOLDEN)
    bits = _mix(keys[:, None] + torch.arange(1, count + 1, device=seeds.device) * GOLDEN)
    return -((_shifted(bits, 12).double() + 0.5) * 2.0**-52).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * MIX_1
    x = (x ^ _shifted(x, 27)) * MIX_2
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right, which torch has for no 64-bit type."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
