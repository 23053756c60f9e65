"""`kernels.paged_attention` in Triton. No launch depends on a length, so a CUDA graph can hold it."""

# Triton reads a kernel's annotations as its signature, and its values are not Python's.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportCallIssue=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels import paged_attention
from nemo_rl.kernels.paged_attention import LayerCache, PagedBatch, Tiles

_PAGE = tl.constexpr(paged_attention.PAGE_SIZE)
_MASKED = tl.constexpr(paged_attention.MASKED)
# Programs take the tiles in turn. This many fill the largest GPUs, and cost little when they find no tile.
_MOST_PROGRAMS = 1024


@triton.jit
def cache_pointer(Address, Like):
    """The start of the cache, as a pointer of the type of `Like`."""
    return tl.multiple_of(tl.load(Address).to(tl.pointer_type(Like.dtype.element_ty)), 16)


@triton.jit
def slot_offset(slot, head, page_stride, SIZE: tl.constexpr):
    """Where a KV head's vector for a slot begins, from the start of its layer's keys or values."""
    return (slot // _PAGE).to(tl.int64) * page_stride + (head * _PAGE + slot % _PAGE) * SIZE


@triton.jit
def _store(
    New, token_stride, head_stride, Address, offset, page_stride, Slots, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    vector = tl.load(New + token * token_stride + head * head_stride + d, d < SIZE)
    target = cache_pointer(Address, New) + offset + slot_offset(tl.load(Slots + token), head, page_stride, SIZE)
    tl.store(target + d, vector, d < SIZE)


def store(key: Tensor, value: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
    for new, pages in ((key.contiguous(), cache.keys), (value.contiguous(), cache.values)):
        tokens, kv_heads, size = new.shape
        place = cache.address, pages.storage_offset(), pages.stride(0)
        _store[tokens, kv_heads](
            new, kv_heads * size, size, *place, batch.slots, size, triton.next_power_of_2(size), num_warps=1
        )


@triton.jit(do_not_specialize=["table_width", "most_parts"])
def _attend(
    Query,
    Address,
    key_offset,
    value_offset,
    page_stride,
    PageTable,
    table_width,
    TileTable,
    TileCount,
    FirstKey,
    EndKey,
    Output,
    Lse,
    most_parts,
    scale,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Flash attention for each tile and KV head. A row of a block is one query head of one token."""
    cache = cache_pointer(Address, Query)
    kd, vd = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    for work in range(tl.program_id(0), tl.load(TileCount) * KV_HEADS, tl.num_programs(0)):
        tile, kv_head = TileTable + work // KV_HEADS * 6, work % KV_HEADS
        rows, tile_start, tile_end = tl.load(tile + 1) * GROUP, tl.load(tile + 3), tl.load(tile + 4)
        pages = PageTable + tl.load(tile + 2) * table_width
        for first_row in range(0, rows, M):
            m = first_row + tl.arange(0, M)
            live, token = m < rows, tl.load(tile) + m // GROUP
            head = token.to(tl.int64) * (KV_HEADS * GROUP) + kv_head * GROUP + m % GROUP
            query = tl.load(Query + head[:, None] * KEY_SIZE + kd, live[:, None] & (kd < KEY_SIZE), 0.0)
            first = tl.maximum(tl.load(FirstKey + token, live, 2**30), tile_start)
            end = tl.minimum(tl.load(EndKey + token, live, 0), tile_end)
            start, stop = tl.min(first), tl.max(end)
            top, total = tl.full([M], _MASKED, tl.float32), tl.zeros([M], tl.float32)
            output = tl.zeros([M, VALUE_BLOCK], tl.float32)
            # Blocks of keys begin at multiples of N, so a query's rounding does not depend on the tile's other queries.
            for block in range(start // N * N, stop, N):
                index = block + tl.arange(0, N)
                there = (index >= start) & (index < stop)
                slot = tl.load(pages + index // _PAGE, there, 0) * _PAGE + index % _PAGE
                at = key_offset + slot_offset(slot, kv_head, page_stride, KEY_SIZE)
                keys = tl.load(cache + at[:, None] + kd, there[:, None] & (kd < KEY_SIZE), 0.0)
                scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
                if SOFTCAP is not None:
                    scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
                seen = (index[None, :] >= first[:, None]) & (index[None, :] < end[:, None])
                new_top = tl.maximum(top, tl.max(tl.where(seen, scores, _MASKED), 1))
                weights, shrink = tl.where(seen, tl.exp(scores - new_top[:, None]), 0.0), tl.exp(top - new_top)
                at = value_offset + slot_offset(slot, kv_head, page_stride, VALUE_SIZE)
                values = tl.load(cache + at[:, None] + vd, there[:, None] & (vd < VALUE_SIZE), 0.0)
                output = tl.dot(weights.to(values.dtype), values, output * shrink[:, None], input_precision="ieee")
                top, total = new_top, total * shrink + tl.sum(weights, 1)
            total = tl.where(total == 0, 1.0, total)
            result = head * most_parts + tl.load(tile + 5)
            output /= total[:, None]
            tl.store(Output + result[:, None] * VALUE_SIZE + vd, output, live[:, None] & (vd < VALUE_SIZE))
            if Lse is not None:
                tl.store(Lse + result, top + tl.log(total), live)


@triton.jit(do_not_specialize=["most_parts"])
def _merge(Outputs, Lse, Parts, Merged, most_parts, SIZE: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr):
    """Merges the parts of one head of one token. A token with no parts gets zeros."""
    token, d = tl.program_id(0), tl.arange(0, BLOCK)
    head = token.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    first, end = tl.load(Parts + 2 * token), tl.load(Parts + 2 * token + 1)
    top, total, merged = tl.full([1], _MASKED, tl.float32), tl.zeros([1], tl.float32), tl.zeros([BLOCK], tl.float32)
    for block in range(first // P * P, end, P):
        part = block + tl.arange(0, P)
        there, at = (part >= first) & (part < end), head * most_parts + part
        lse = tl.load(Lse + at, there, _MASKED)
        outputs = tl.load(Outputs + at[:, None] * SIZE + d[None, :], there[:, None] & (d[None, :] < SIZE), 0.0)
        new_top = tl.maximum(top, tl.max(lse))
        weights, shrink = tl.exp(lse - new_top), tl.exp(top - new_top)
        merged = merged * shrink + tl.sum(outputs * weights[:, None], 0)
        top, total = new_top, total * shrink + tl.sum(weights)
    tl.store(Merged + head * SIZE + d, merged / tl.where(total == 0, 1.0, total), d < SIZE)


def attend(query: Tensor, cache: LayerCache, batch: PagedBatch, scale: float, softcap: float | None) -> Tensor:
    (tokens, heads, key_size), (_, kv_heads, _, value_size) = query.shape, cache.values.shape
    query, merged = query.contiguous(), query.new_empty(tokens, heads, value_size)
    outputs, lse = merged, None
    if batch.parts is not None:
        outputs = query.new_empty(tokens, heads, batch.most_parts, value_size, dtype=torch.float32)
        lse = outputs.new_empty(tokens, heads, batch.most_parts)
    key_block, value_block = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    for tiles in batch.tiles:
        _attend[(min(len(tiles.table) * kv_heads, _MOST_PROGRAMS),)](
            *(query, cache.address, cache.keys.storage_offset(), cache.values.storage_offset(), cache.keys.stride(0)),
            *(batch.page_table, batch.page_table.stride(0), tiles.table, tiles.count, batch.first_key, batch.end_key),
            *(outputs, lse, batch.most_parts, float(scale), softcap or None),
            *(kv_heads, heads // kv_heads, key_size, value_size, key_block, value_block),
            **_blocks(tiles, heads // kv_heads, max(key_block, value_block) * query.dtype.itemsize),
        )
    if lse is not None:
        _merge[tokens, heads](
            outputs, lse, batch.parts, merged, batch.most_parts, value_size, value_block, 16, num_warps=2
        )
    return merged


def _blocks(tiles: Tiles, group: int, vector_bytes: int) -> dict[str, int]:
    """Block sizes that fit 99 KiB of shared memory, which is the least on any GPU from Ampere on."""
    rows = max(16, min(1 << (tiles.usual_queries * group - 1).bit_length(), 128, 2**15 // vector_bytes))
    keys = max(16, min(64, 2**14 // vector_bytes))
    return {"M": rows, "N": keys, "num_warps": 8 if rows > 64 else 4, "num_stages": 3 if rows < 64 else 2}
