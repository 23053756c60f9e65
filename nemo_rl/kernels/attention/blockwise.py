"""Attention on blocks of a packed sequence. Each call also returns the log-sum-exp by which blocks are merged.

Queries are [1, heads, q, dim], and keys and values are [1, kv_heads, k, dim]. The backward pass takes the output and
log-sum-exp of the merged attention, and returns these blocks' share of the gradients.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.batch import to_device
from nemo_rl.kernels.attention.blocks import Block
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.cpu import attention

logger = logging.getLogger(__name__)

_aten: Any = torch.ops.aten
# Finite, so that a query which sees nothing in a block gets a weight of zero there rather than NaN.
_HIDDEN = -1e30

type Kernel = Literal["varlen", "efficient", "compiled", "cpu", "tiles"]
"""In order: varlen flash attention, SDPA's memory-efficient kernel, our C kernel, SDPA's CPU kernel, plain matmuls."""


def choose(query: Tensor, value: Tensor, spec: AttentionSpec, implementation: str | None = None) -> Kernel:
    """Choose the kernel for a layer's unmasked blocks: the fastest that an `attn_implementation` allows."""
    dim, sdpa = query.shape[-1], implementation == "sdpa"
    flash = not sdpa or torch.backends.cuda.flash_sdp_enabled()  # the setting covers the CPU's kernel too
    efficient = not sdpa or torch.backends.cuda.mem_efficient_sdp_enabled()
    kernel: Kernel
    if implementation == "eager" or spec.softcap or dim != value.shape[-1]:
        kernel = "tiles"
    elif query.is_cuda and dim % 8 == 0:
        ampere = torch.cuda.get_device_capability(query.device) >= (8, 0)
        sized = dim <= 192 or 224 < dim <= 256  # some GPUs have no backward pass in between
        fits = ampere and sized and query.dtype == torch.bfloat16
        kernel = "varlen" if flash and fits else "efficient" if efficient else "tiles"
    elif implementation not in ("sdpa", "flash_attention_2") and attention.fits(query, value):
        kernel = "compiled"
    else:
        kernel = "cpu" if flash and query.is_cpu else "tiles"
    if (sdpa and kernel == "tiles") or (implementation == "flash_attention_2" and kernel != "varlen"):
        cap = " and a soft cap" * bool(spec.softcap)
        _warn_once(implementation, f"{query.dtype} on {query.device.type} with heads of {dim}{cap}", kernel)
    return kernel


@cache
def _warn_once(implementation: str, case: str, kernel: Kernel) -> None:
    used = "plain matmuls, as with eager" if kernel == "tiles" else "a kernel of SDPA's"
    logger.warning(
        "attn_implementation=%s has no kernel enabled for %s, so that runs on %s.", implementation, case, used
    )


@dataclass(frozen=True)
class KernelCall:
    """One call of a kernel: which queries and keys it gets, and any [q, k] mask `keep`.

    `bounds` describes a call with several blocks: it has flash attention's `cu_seqlens` and longest lengths, or the C
    kernel's table.
    """

    queries: slice | Tensor
    keys: slice | Tensor
    kernel: Kernel
    causal: bool = False
    keep: Tensor | None = None
    bounds: tuple[Any, ...] = ()

    @classmethod
    def of(cls, bundle: Sequence[Block], device: torch.device) -> "KernelCall":
        """Build the varlen flash attention call for one of the lists from `bundles`."""

        def joined(spans: list[slice]) -> tuple[slice | Tensor, Tensor, int]:
            sizes, whole = [span.stop - span.start for span in spans], slice(spans[0].start, spans[-1].stop)
            if sum(sizes) < whole.stop - whole.start:
                whole = to_device(torch.cat([torch.arange(span.start, span.stop) for span in spans]), device)
            return whole, to_device(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32), device), max(sizes)

        (queries, *q), (keys, *k) = joined([b.queries for b in bundle]), joined([b.keys for b in bundle])
        return cls(queries, keys, "varlen", bundle[0].kind == "causal", bounds=(q[0], k[0], q[1], k[1]))


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [tensor[0].transpose(0, 1).contiguous() for tensor in tensors]


def _varlen_options(call: KernelCall, spec: AttentionSpec) -> dict[str, Any]:
    left, right = (spec.window - 1, 0) if spec.window and call.causal else (-1, -1)
    return {"scale": spec.scale, "window_size_left": left, "window_size_right": right}


def _ungrouped(*tensors: Tensor) -> list[Tensor]:
    """Repeat the KV heads and cast to fp32. The efficient kernel has no GQA, and no bf16 before Ampere."""
    return [tensor.float().repeat_interleave(tensors[0].shape[1] // tensor.shape[1], dim=1) for tensor in tensors]


def forward(query: Tensor, key: Tensor, value: Tensor, call: KernelCall, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """Return the [1, heads, q, dim] output and the [1, heads, q] log-sum-exp, which is in fp32."""
    if call.kernel == "cpu":
        return _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, call.causal, scale=spec.scale)
    if call.kernel == "varlen":
        output, lse, *_ = _aten._flash_attention_forward(
            *_by_token(query, key, value), *call.bounds, 0.0, call.causal, False, **_varlen_options(call, spec)
        )
        return output.transpose(0, 1)[None], lse[None]
    if call.kernel == "efficient":
        output, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            *_ungrouped(query, key, value), None, True, 0.0, call.causal, scale=spec.scale
        )
        return output, lse[:, :, : query.shape[2]]  # it pads this to a multiple of 32
    scores, _ = _scores(query, key, call, spec)
    lse = scores.logsumexp(-1)
    output = scores.softmax(-1).to(value.dtype) @ value.unsqueeze(2)
    return output.flatten(1, 2), lse.flatten(1, 2)


def backward(
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    lse: Tensor,
    call: KernelCall,
    spec: AttentionSpec,
) -> Sequence[Tensor]:
    """Return the gradients of the queries, keys and values in `inputs`."""
    query, key, value = inputs
    if call.kernel == "cpu":
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, *inputs, output, lse, 0.0, call.causal, scale=spec.scale
        )
    if call.kernel == "varlen":
        seed = torch.zeros(2, dtype=torch.uint64, device=query.device)  # for a dropout of 0
        arguments = *_by_token(grad, *inputs, output), lse[0].contiguous(), *call.bounds, 0.0, call.causal, seed, seed
        grads = _aten._flash_attention_backward(*arguments, **_varlen_options(call, spec))
        return [own.transpose(0, 1)[None] for own in grads]
    if call.kernel == "efficient":
        *wide, output = _ungrouped(grad, *inputs, output)
        seed, padded = torch.zeros((), dtype=torch.long), pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
        grads = _aten._scaled_dot_product_efficient_attention_backward(
            *wide,
            None,
            output,
            padded.contiguous(),
            seed,
            seed,
            0.0,
            [True] * 3 + [False],
            call.causal,
            scale=spec.scale,
        )
        return [own.unflatten(1, (x.shape[1], -1)).sum(2) for own, x in zip(grads[:3], inputs, strict=True)]
    scores, slope = _scores(query, key, call, spec)
    grad, query, output, lse = (x.float().unflatten(1, (key.shape[1], -1)) for x in (grad, query, output, lse))
    key, value = key.float().unsqueeze(2), value.float().unsqueeze(2)
    probs = (scores - lse.unsqueeze(-1)).exp()
    grad_scores = probs * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * slope
    return (grad_scores @ key).flatten(1, 2), (grad_scores.mT @ query).sum(2), (probs.mT @ grad).sum(2)


def _scores(query: Tensor, key: Tensor, call: KernelCall, spec: AttentionSpec) -> tuple[Tensor, Tensor | float]:
    """Return the [1, kv_heads, group, q, k] fp32 scores, and their derivative with respect to the dot products."""
    scores = query.float().unflatten(1, (key.shape[1], -1)) @ key.float().unsqueeze(2).mT * spec.scale
    slope = spec.scale
    if spec.softcap:
        squashed = (scores / spec.softcap).tanh()
        scores, slope = squashed * spec.softcap, (1 - squashed.square()) * spec.scale
    keep = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril() if call.causal else call.keep
    return scores if keep is None else scores.masked_fill(~keep, _HIDDEN), slope
