"""Hand-made tables over a paged cache, and dense attention in float64 as their oracle."""

import torch

from nemo_rl.kernels.paged_attention import PAGE_SIZE, LayerCache, PagedBatch, Tiles, store

SHAPES = {
    "grouped": dict(heads=6, kv_heads=2, key_size=32, value_size=32),
    "window": dict(heads=2, kv_heads=1, key_size=32, value_size=32, window=21),
    "capped": dict(heads=1, kv_heads=1, key_size=24, value_size=8, softcap=0.8),
}
# The first three sequences share five pages. The tokens 30 to 39 of the last attend both ways, as an image's do.
PAGES = [[7, 2, 9, 4, 11, 1], [7, 2, 9, 4, 11, 3], [7, 2, 9, 4, 11, 5], [10, 6, 8, 0, 0, 0]]
LENGTHS, SHARED, IMAGE = [90, 83, 81, 45], 80, range(30, 40)


def empty_cache(pages, kv_heads, key_size, value_size, device):
    """A layer that lies in the middle of each page. Its memory is NaN, as fresh memory may be."""
    sizes = [PAGE_SIZE * size for size in (3, kv_heads * key_size, kv_heads * value_size, 5)]
    memory = torch.full((pages, sum(sizes)), torch.nan, device=device)
    keys, values = (own.unflatten(1, (kv_heads, PAGE_SIZE, -1)) for own in memory.split(sizes, 1)[1:3])
    return LayerCache(keys, values, torch.tensor([memory.data_ptr()], device=device))


class Case:
    """A token is a pair of its sequence and its index."""

    def __init__(self, shape, device):
        self.device, self.window, self.softcap = device, shape.get("window"), shape.get("softcap")
        self.scale, generator = shape["key_size"] ** -0.5, torch.Generator().manual_seed(0)
        self.query, self.key, self.value = (
            torch.randn(4, 90, shape[heads], shape[size], generator=generator).to(device)
            for heads, size in (("heads", "key_size"), ("kv_heads", "key_size"), ("kv_heads", "value_size"))
        )
        for own in (self.key, self.value):
            own[1:3, :SHARED] = own[0, :SHARED]
        self.cache = empty_cache(12, shape["kv_heads"], shape["key_size"], shape["value_size"], device)

    def seen(self, sequence, index):
        end = IMAGE.stop if sequence == 3 and index in IMAGE else index + 1
        return max(0, index + 1 - self.window) if self.window else 0, end

    def batch(self, tokens, tile_lists, parts=None):
        def tensor(values):
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        slots = [PAGES[row][index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for row, index in tokens]
        first, end = zip(*(self.seen(*token) for token in tokens), strict=True)
        unused = [(99, 99, 99, 0, 99, 99)]
        tiles = [Tiles(tensor(own + unused), tensor([len(own)]), 4) for own in tile_lists]
        parts = (tensor(parts), 4) if parts else ()
        return PagedBatch(*map(tensor, (PAGES, slots, first, end)), tiles, *parts), tokens

    def prefill(self):
        """All but each sequence's last token, and what the sequences share once."""
        spans = [(0, range(50)), (0, range(50, 89)), (1, range(SHARED, 82)), (3, range(44))]
        tokens = [(row, index) for row, span in spans for index in span]
        return self.batch(
            tokens, [[(tokens.index((row, own[0])), len(own), row, 0, own.stop, 0) for row, own in spans]]
        )

    def decode(self, sequences=(0, 1, 2, 3)):
        """The last tokens. A window sees nothing of the first shared part, and the last sequence has no such parts."""
        sharing = sum(row < 3 for row in sequences)
        shared = [(0, sharing, sequences[0], 0, 48, 0), (0, sharing, sequences[0], 48, SHARED, 1)]
        own = [(at, 1, row, SHARED * (row < 3), 96, 2) for at, row in enumerate(sequences)]
        parts = [(0 if row < 3 else 2, 3) for row in sequences]
        return self.batch([(row, LENGTHS[row] - 1) for row in sequences], [shared, own], parts)

    def fill(self):
        for batch, tokens in (self.prefill(), self.decode()):
            store(*self.new_keys(tokens), self.cache, batch)

    def queries(self, tokens):
        return torch.stack([self.query[token] for token in tokens])

    def new_keys(self, tokens):
        return [torch.stack([own[token] for token in tokens]) for own in (self.key, self.value)]

    def expected(self, tokens):
        results, group = [], self.query.shape[2] // self.key.shape[2]
        for token in tokens:
            keys, values = (own[token[0], slice(*self.seen(*token))].double() for own in (self.key, self.value))
            scores = (keys.repeat_interleave(group, 1) * self.query[token]).sum(-1) * self.scale
            scores = self.softcap * (scores / self.softcap).tanh() if self.softcap else scores
            results.append((scores.softmax(0)[..., None] * values.repeat_interleave(group, 1)).sum(0))
        return torch.stack(results).float()
