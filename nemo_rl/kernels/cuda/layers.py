"""What lies between the matrix products of a Llama-style layer, as three Triton kernels. They have no backward pass.

Their plain reference is transformers' own modules.
"""

# Triton reads a kernel's annotations as its signature, and its values are not Python's.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportCallIssue=false

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.cuda.paged_attention import cache_pointer, slot_offset
from nemo_rl.kernels.paged_attention import LayerCache

_HEADS_AT_ONCE = 8
_COLUMNS_AT_ONCE = 1024


@triton.jit
def _add_rms_norm(Residual, Update, Weight, Output, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at, there = tl.program_id(0).to(tl.int64) * SIZE + i, i < SIZE
    x = tl.load(Residual + at, there, 0.0)
    if Update is not None:
        x += tl.load(Update + at, there, 0.0)
        tl.store(Residual + at, x, there)
    wide = x.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + epsilon)).to(x.dtype)
    tl.store(Output + at, normed * tl.load(Weight + i, there, 0.0), there)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Add any `update` to the contiguous [tokens, hidden] `residual` in place, and return the sum's RMS norm."""
    (tokens, size), output = residual.shape, residual.new_empty(residual.shape)
    block = triton.next_power_of_2(size)
    _add_rms_norm[(tokens,)](residual, update, weight, output, epsilon, size, block, num_warps=8 if block > 2048 else 4)
    return output


@triton.jit
def _rotate_and_store(
    Qkv,
    Cos,
    Sin,
    QueryNorm,
    KeyNorm,
    epsilon,
    Query,
    Address,
    key_offset,
    value_offset,
    page_stride,
    Slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    H: tl.constexpr,
):
    """Takes H of a token's heads, which are the queries', then the keys', then the values'."""
    token, half = tl.program_id(0).to(tl.int64), SIZE // 2
    head, d = tl.program_id(1) * H + tl.arange(0, H)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    there = (head < HEADS + 2 * KV_HEADS) & (d < half)
    source = Qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE + d
    raw_low, raw_high = tl.load(source, there, 0.0).to(tl.float32), tl.load(source + half, there, 0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if QueryNorm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + epsilon)
        low *= scale * tl.where(is_query, tl.load(QueryNorm + d, d < half), tl.load(KeyNorm + d, d < half))
        high *= scale * tl.where(
            is_query, tl.load(QueryNorm + half + d, d < half), tl.load(KeyNorm + half + d, d < half)
        )
    cos, sin = tl.load(Cos + token * SIZE + d, d < half), tl.load(Sin + token * SIZE + d, d < half)
    low, high = (
        tl.where(is_value, raw_low, low * cos - high * sin),
        tl.where(is_value, raw_high, high * cos + low * sin),
    )

    target = Query + (token * HEADS + head) * SIZE + d
    tl.store(target, low, there & is_query)
    tl.store(target + half, high, there & is_query)
    kv_head = head - HEADS - tl.where(is_value, KV_HEADS, 0)
    at = tl.where(is_value, value_offset, key_offset) + slot_offset(tl.load(Slots + token), kv_head, page_stride, SIZE)
    target = cache_pointer(Address, Qkv) + at + d
    tl.store(target, low, there & (head >= HEADS))
    tl.store(target + half, high, there & (head >= HEADS))


def rotate_and_store(
    qkv: Tensor,
    rotation: tuple[Tensor, Tensor],
    norms: tuple[Tensor, Tensor, float] | None,
    cache: LayerCache,
    slots: Tensor,
) -> Tensor:
    """Normalise and rotate queries and keys, write keys and values to the cache, and return the queries.

    Args:
        qkv: [tokens, (heads + 2 kv_heads) × size] the merged projection's output.
        rotation: RoPE's cosines and sines, each contiguous and [tokens, size], with two equal halves.
        norms: the weights of the queries' and the keys' RMS norms and their epsilon, if the model has them.
    """
    tokens, (_, kv_heads, _, size) = len(qkv), cache.keys.shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    query = qkv.new_empty(tokens, heads, size)
    _rotate_and_store[tokens, triton.cdiv(heads + 2 * kv_heads, _HEADS_AT_ONCE)](
        *(qkv, *rotation, *(norms or (None, None, 0.0)), query),
        *(cache.address, cache.keys.storage_offset(), cache.values.storage_offset(), cache.keys.stride(0), slots),
        *(heads, kv_heads, size, triton.next_power_of_2(size // 2), _HEADS_AT_ONCE),
    )
    return query


@triton.jit
def _swiglu(GateUp, Output, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GateUp + token * 2 * SIZE + i, i < SIZE, 0.0).to(tl.float32)
    up = tl.load(GateUp + token * 2 * SIZE + SIZE + i, i < SIZE, 0.0)
    tl.store(Output + token * SIZE + i, gate * tl.sigmoid(gate) * up, i < SIZE)


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) × up, from the merged projection's [tokens, 2 × size] output."""
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, size)
    _swiglu[tokens, triton.cdiv(size, _COLUMNS_AT_ONCE)](gate_up, output, size, _COLUMNS_AT_ONCE)
    return output
