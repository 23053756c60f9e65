# ruff: noqa: ANN001, ANN202
# pyright: reportCallIssue=false, reportGeneralTypeIssues=false
"""Triton kernels for the forward and the backward pass of log-probs over one block of logits.

Both take `raw`, the contiguous [tokens, columns] output of the head's matmul, and [tokens] `targets`, which count from
the block's first column and may lie outside the block. A logit is `factor × raw`, soft-capped and then divided by the
temperature.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 8


@triton.jit
def _logits(raw, factor, softcap, temperature):
    """Return the logits in fp32, and their derivative with respect to `raw`."""
    x = raw.to(tl.float32) * factor
    slope = factor / temperature
    if softcap is not None:
        squashed = 2 * tl.sigmoid(x * (2 / softcap)) - 1  # tanh
        x = squashed * softcap
        slope = slope * (1 - squashed * squashed)
    return x * (1 / temperature), slope


@triton.jit
def _statistics(Raw, Targets, Output, columns, factor, softcap, temperature, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    Raw += token * columns
    # An online softmax. Over the columns so far, `mass` sums e^(x - top) and `moment` sums e^(x - top) (x - top).
    top, mass, moment = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x, _ = _logits(tl.load(Raw + at, at < columns, 0.0), factor, softcap, temperature)
        x = tl.where(at < columns, x, -1e30)
        higher = tl.maximum(top, tl.max(x))
        weights, shrink = tl.exp(x - higher), tl.exp(top - higher)
        moment = shrink * (moment + mass * (top - higher)) + tl.sum(weights * (x - higher))
        mass = shrink * mass + tl.sum(weights)
        top = higher
    target = tl.load(Targets + token)
    here = (target >= 0) & (target < columns)
    picked, _ = _logits(tl.load(Raw + target, here, 0.0), factor, softcap, temperature)
    tl.store(Output + 3 * token, top + tl.log(mass))
    tl.store(Output + 3 * token + 1, tl.log(mass) - moment / mass)
    tl.store(Output + 3 * token + 2, tl.where(here, picked, 0.0))


def statistics(raw: Tensor, targets: Tensor, factor: float, softcap: float | None, temperature: float) -> Tensor:
    """Return [tokens, 3] in fp32: the block's log-sum-exp, its own softmax's entropy, and the target's logit or 0."""
    (tokens, columns), output = raw.shape, raw.new_empty(len(raw), 3, dtype=torch.float32)
    _statistics[(tokens,)](raw, targets, output, columns, factor, softcap, temperature, BLOCK, num_warps=WARPS)
    return output


@triton.jit
def _gradient(Raw, Targets, Rows, columns, factor, softcap, temperature, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    Raw += token * columns + at
    Rows += 4 * token
    lse, entropy, of_logprob, of_entropy = tl.load(Rows), tl.load(Rows + 1), tl.load(Rows + 2), tl.load(Rows + 3)
    x, slope = _logits(tl.load(Raw, at < columns, 0.0), factor, softcap, temperature)
    logprobs = x - lse
    # The entropy's derivative is -p (log p + entropy).
    grad = -tl.exp(logprobs) * (of_logprob + of_entropy * (logprobs + entropy))
    grad += tl.where(at == tl.load(Targets + token), of_logprob, 0.0)
    tl.store(Raw, (grad * slope).to(Raw.dtype.element_ty), at < columns)


def gradient_(
    raw: Tensor, targets: Tensor, rows: Tensor, factor: float, softcap: float | None, temperature: float
) -> Tensor:
    """Overwrite `raw` with its gradient, and return it.

    `rows` is [tokens, 4] in fp32: the log-sum-exp and the entropy over the whole vocabulary, and the gradients of the
    target's log-prob and of that entropy.
    """
    tokens, columns = raw.shape
    grid = tokens, triton.cdiv(columns, BLOCK)
    _gradient[grid](raw, targets, rows, columns, factor, softcap, temperature, BLOCK, num_warps=WARPS)
    return raw
