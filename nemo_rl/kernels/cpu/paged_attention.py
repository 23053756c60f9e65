"""Paged attention for the engine on a CPU, by a C kernel that reads the KV cache's pages in place."""

import torch
from torch import Tensor

from nemo_rl.kernels import cpu
from nemo_rl.kernels.cpu import attention
from nemo_rl.kernels.paged_attention import PAGE_SIZE, LayerCache, PagedBatch


def takes(key: Tensor, value: Tensor, softcap: float | None) -> bool:
    """Whether the kernel serves a layer with keys and values like these."""
    return not softcap and key.shape[-1] == value.shape[-1] and attention.fits(key, value)


def attend(query: Tensor, cache: LayerCache, batch: PagedBatch, scale: float, softcap: float | None) -> Tensor:
    """The C version of `kernels.paged_attention.attend`. It merges tiles as it goes, so it needs no scratch memory."""
    (tokens, heads, size), kv_heads = query.shape, cache.keys.shape[1]
    query = cpu.dense(query)
    output, lse = torch.zeros_like(query), query.new_full((tokens, heads), -torch.inf)
    query_row, output_row, lse_row = (x.transpose(0, 1)[None] for x in (query, output, lse))
    views = attention.views([query_row, cache.keys, cache.values, output_row, lse_row])
    for tiles in batch.tiles:
        cpu.call(
            *("attend_pages", views, tiles.table, tiles.count, batch.page_table, batch.page_table.stride(0), PAGE_SIZE),
            *(batch.first_key, batch.end_key, kv_heads, heads // kv_heads, size, float(scale)),
            attention.parts_of(cache.keys),
        )
    return output
