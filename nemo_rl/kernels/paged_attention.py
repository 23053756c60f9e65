"""Attention over a paged KV cache: the tables that every kernel reads, and the plain torch reference.

The work is a list of tiles. A tile is some adjacent queries and a range of keys that lie in the same pages for all of
them, so those keys are read once. A query may be in several tiles, whose results merge by their log-sum-exp.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_SIZE = 16
"""The tokens in a page."""
MASKED = -1e30
"""The score of a key that is not seen. It is finite, so that a tile in which a query sees nothing gives no NaN."""
_KEYS_AT_ONCE = 256


@dataclass(frozen=True)
class LayerCache:
    """One layer's views of the cache.

    Attributes:
        keys: [pages, kv_heads, PAGE_SIZE, key_size]
        values: [pages, kv_heads, PAGE_SIZE, value_size]
        address: [1] where the storage of both begins. A captured kernel reads it from here, so that its CUDA graph
            stays valid when the cache is freed for training and allocated again.
    """

    keys: Tensor
    values: Tensor
    address: Tensor


@dataclass(frozen=True)
class Tiles:
    """A list of tiles in a buffer that may be longer.

    Attributes:
        table: [capacity, 6] int32. A row holds the first query, the number of queries, their row of the page table, the
            first key, the end of the keys, and which part of its queries' results the tile gives.
        count: [1] int32, how many rows are in use.
        usual_queries: how many queries a tile usually has, for a kernel to choose its block size.
    """

    table: Tensor
    count: Tensor
    usual_queries: int


@dataclass(frozen=True)
class PagedBatch:
    """Where the tokens of one forward pass are stored, and what they attend to. All tensors are int32.

    Attributes:
        page_table: [sequences, width] each sequence's pages, in order.
        slots: [tokens] where each token's keys and values go, as page × PAGE_SIZE + place in the page.
        first_key: [tokens] the index in its sequence of the first key that each token sees.
        end_key: [tokens] one more than that of the last.
        tiles: the work.
        parts: [tokens, 2] the first of each token's parts and their end, or None if each token is in one tile.
        most_parts: a bound on the end of those.
    """

    page_table: Tensor
    slots: Tensor
    first_key: Tensor
    end_key: Tensor
    tiles: Sequence[Tiles]
    parts: Tensor | None = None
    most_parts: int = 1


def store(key: Tensor, value: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
    """Write [tokens, kv_heads, size] keys and values to their slots."""
    pages, places = batch.slots // PAGE_SIZE, batch.slots % PAGE_SIZE
    cache.keys[pages, :, places] = key
    cache.values[pages, :, places] = value


def attend(query: Tensor, cache: LayerCache, batch: PagedBatch, scale: float, softcap: float | None) -> Tensor:
    """From [tokens, heads, key_size] queries to [tokens, heads, value_size] outputs. It computes in fp32."""
    tokens, heads, _ = query.shape
    outputs = query.new_zeros(tokens, batch.most_parts, heads, cache.values.shape[-1], dtype=torch.float32)
    lses = query.new_full((tokens, batch.most_parts, heads), MASKED, dtype=torch.float32)
    for tiles in batch.tiles:
        if len(table := tiles.table[: int(tiles.count)]):
            first_query, count, *_, part = table[:, :, None].unbind(1)
            places = torch.arange(int(count.max()), device=query.device)
            at, real = first_query + places.minimum(count - 1), places < count
            output, lse = _attend_tiles(query, at, table, cache, batch, scale, softcap)
            where = at[real], part.expand_as(at)[real]
            outputs[where], lses[where] = output[real], lse[real]
    return (outputs * lses.softmax(1)[..., None]).sum(1).to(query.dtype)


def _attend_tiles(
    query: Tensor, at: Tensor, table: Tensor, cache: LayerCache, batch: PagedBatch, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The [tiles, queries, heads, size] outputs and their log-sum-exp, for the [tiles, queries] tokens `at`."""
    _, _, row, start, stop, _ = table[:, :, None].unbind(1)
    first, end = batch.first_key[at].maximum(start), batch.end_key[at].minimum(stop)
    start, stop = first.amin(1, keepdim=True), end.amax(1, keepdim=True)
    query = query[at].float().unflatten(2, (cache.keys.shape[1], -1))
    output, lse = query.new_zeros(*query.shape[:-1], cache.values.shape[-1]), torch.full_like(query[..., 0], MASKED)
    for steps in torch.arange(max(1, int((stop - start).max())), device=at.device).split(_KEYS_AT_ONCE):
        # Past its last key, a tile reads that key again, because a slot that was never written may hold NaN.
        read = (start + steps).minimum(stop - 1)
        pages = batch.page_table[row, read // PAGE_SIZE]
        keys, values = (
            own[pages, :, read % PAGE_SIZE].float().where((start < stop)[..., None, None], 0)
            for own in (cache.keys, cache.values)
        )
        scores = torch.einsum("tqhgd,tkhd->tqhgk", query, keys) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        index = (start + steps)[:, None]
        seen = (first[..., None] <= index) & (index < end[..., None])
        scores = scores.where(seen[:, :, None, None], MASKED)
        own_output, own_lse = torch.einsum("tqhgk,tkhd->tqhgd", scores.softmax(-1), values), scores.logsumexp(-1)
        output, lse = output.lerp(own_output, (own_lse - lse).sigmoid()[..., None]), lse.logaddexp(own_lse)
    return output.flatten(2, 3), lse.flatten(2, 3)
