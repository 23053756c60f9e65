"""Attention on one block, returning the log-sum-exp with which blocks are merged.

Queries are [1, heads, q, dim]; keys and values are [1, kv_heads, k, dim]; `keep` is a [q, k] mask or None. The backward
pass takes the output and log-sum-exp of the merged attention, and gives this block's share of the gradients.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.models.hook import AttentionSpec

_aten: Any = torch.ops.aten
# Finite, so that a query which sees nothing in a block gets a weight of zero there rather than NaN.
_HIDDEN = -1e30


def is_fused(query: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
    """Whether a flash kernel takes this layer's unmasked blocks, whatever their size."""
    dim = query.shape[-1]
    if spec.softcap or dim != value.shape[-1]:
        return False
    if query.is_cuda:
        ampere = torch.cuda.get_device_capability(query.device) >= (8, 0)
        sized = dim % 8 == 0 and (dim <= 192 or 224 < dim <= 256)  # some GPUs have no backward pass in between
        return ampere and sized and query.dtype == torch.bfloat16
    return query.is_cpu


def forward(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, keep: Tensor | None, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    """The [1, heads, q, dim] output and the [1, heads, q] fp32 log-sum-exp."""
    if keep is None and is_fused(query, value, spec):
        flash = (
            _aten._scaled_dot_product_flash_attention_for_cpu
            if query.is_cpu
            else _aten._scaled_dot_product_flash_attention
        )
        return flash(query, key, value, 0.0, causal, scale=spec.scale)[:2]
    scores, _ = _scores(query, key, causal, keep, spec)
    lse = scores.logsumexp(-1)
    output = scores.softmax(-1).to(value.dtype) @ value.unsqueeze(2)
    return output.flatten(1, 2), lse.flatten(1, 2)


def backward(
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    lse: Tensor,
    causal: bool,
    keep: Tensor | None,
    spec: AttentionSpec,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys and values in `inputs`."""
    query, key, value = inputs
    if keep is None and is_fused(query, value, spec):
        if query.is_cpu:
            return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, *inputs, output, lse, 0.0, causal, scale=spec.scale
            )
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
        unbatched = (None, None, query.shape[2], key.shape[2])
        return _aten._scaled_dot_product_flash_attention_backward(
            grad, *inputs, output, lse.contiguous(), *unbatched, 0.0, causal, no_dropout, no_dropout, scale=spec.scale
        )
    scores, slope = _scores(query, key, causal, keep, spec)
    grad, query, output, lse = (x.float().unflatten(1, (key.shape[1], -1)) for x in (grad, query, output, lse))
    key, value = key.float().unsqueeze(2), value.float().unsqueeze(2)
    probs = (scores - lse.unsqueeze(-1)).exp()
    grad_scores = probs * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * slope
    return (grad_scores @ key).flatten(1, 2), (grad_scores.mT @ query).sum(2), (probs.mT @ grad).sum(2)


def _scores(
    query: Tensor, key: Tensor, causal: bool, keep: Tensor | None, spec: AttentionSpec
) -> tuple[Tensor, Tensor | float]:
    """[1, kv_heads, group, q, k] fp32 scores, and their derivative in the dot products."""
    scores = query.float().unflatten(1, (key.shape[1], -1)) @ key.float().unsqueeze(2).mT * spec.scale
    slope = spec.scale
    if spec.softcap:
        squashed = (scores / spec.softcap).tanh()
        scores, slope = squashed * spec.softcap, (1 - squashed.square()) * spec.scale
    if causal:
        keep = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return scores if keep is None else scores.masked_fill(~keep, _HIDDEN), slope
