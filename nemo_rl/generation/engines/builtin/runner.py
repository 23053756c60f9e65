"""The runner carries out the scheduler's steps on the device. It decides nothing about who runs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.generation.engines.builtin import graphs, tables
from nemo_rl.generation.engines.builtin.cache import KVCache
from nemo_rl.generation.engines.builtin.forward import ForwardPass, Inputs, Kernels
from nemo_rl.generation.engines.builtin.sample import Rules, Sample, image_inputs_of
from nemo_rl.generation.engines.builtin.sampler import Sampler, rules_of
from nemo_rl.generation.engines.builtin.scheduler import Chunk, Decode, Limits, Prefill
from nemo_rl.kernels.paged_attention import PAGE_SIZE, PagedBatch, Tiles

_NOT_DRAWN = -1
_MOST_SAMPLERS = 16
_SHORTEST_TABLES = 1024


class Runner:
    """Adds the tokens that a step draws to its samples.

    A decode step reads and writes only static buffers, and nothing in it waits for the host. The host fills the buffers
    before a burst of steps and reads them after it, so with `cuda_graphs` a step is one launch.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        forward: ForwardPass,
        cache: KVCache,
        kernels: Kernels,
        limits: Limits,
        cuda_graphs: graphs.CudaGraphs | None = None,
    ) -> None:
        self._config, self._forward, self._cache, self._kernels = config, forward, cache, kernels
        self._device, self._burst, self._graphs = cache.device, limits.burst, cuda_graphs
        self._most_rows = self._rows_for(limits.max_batch_size)
        self._samplers: dict[tuple[Rules, ...], Sampler] = {}
        self._buffers: _DecodeBuffers | None = None

    def run(self, step: Prefill | Decode) -> Sequence[Sample]:
        """Returns the samples that have new tokens."""
        return self._prefill(step) if isinstance(step, Prefill) else self._decode(step)

    def _rows_for(self, samples: int) -> int:
        return graphs.padded(samples) if self._graphs else samples

    def _sampler(self, samples: Sequence[Sample]) -> Sampler:
        if (rules := rules_of(samples)) not in self._samplers:
            if len(self._samplers) >= _MOST_SAMPLERS:  # a server's callers may each choose their own top-p
                self._samplers.clear()
                if self._graphs:
                    self._graphs.clear()
            self._samplers[rules] = Sampler(rules, self._most_rows, self._kernels.draw, self._device)
        return self._samplers[rules]

    def _prefill(self, step: Prefill) -> Sequence[Sample]:
        logits = self.prefill_logits(step.chunks)
        if step.copies:
            self._cache.copy(step.copies)
        groups = [chunk.drawing for chunk in step.chunks if chunk.drawing]
        if samples := [sample for group in groups for sample in group]:
            rows = [row for row, group in enumerate(groups) for _ in group]
            self._sampler(samples).extend(samples, logits[torch.tensor(rows, device=self._device)])
        return samples

    def prefill_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Read the chunks, and return the last logits of those that reach their sample's end."""

        def tensor(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.as_tensor(values, dtype=dtype, device=self._device)

        samples, spans = [chunk.sample for chunk in chunks], [chunk.span for chunk in chunks]
        images, width = image_inputs_of(samples, spans, self._device), max(len(sample.pages[0]) for sample in samples)
        rows = np.repeat(np.arange(len(spans)), [len(span) for span in spans])
        indices = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        starts = np.cumsum([0, *(len(sample.tokens) for sample in samples)])[rows]  # of the samples, in the prefill
        ahead = images.ahead(self._config) if images else []
        table = tables.prefill_tiles(chunks)
        tiles, batches = [Tiles(tensor(table), tensor([len(table)]), tables.PREFILL_TILE)], []
        for group, window in enumerate(self._cache.windows):
            pages, ends = tables.page_table(samples, group, len(samples), width), indices + 1
            for image in (reach.keys for reach in ahead if window or reach.ahead == "always"):
                inside = (image.start <= starts + indices) & (starts + indices < image.stop)
                ends = np.where(inside, image.stop - starts, ends)
            slots = pages[rows, indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
            firsts = _first_key(indices, window)
            batches.append(PagedBatch(tensor(pages), tensor(slots), tensor(firsts), tensor(ends), tiles))

        ids = [token for chunk in chunks for token in chunk.sample.tokens[chunk.span.start : chunk.span.stop]]
        lasts = np.cumsum([len(span) for span in spans])[[bool(chunk.drawing) for chunk in chunks]] - 1
        inputs = Inputs(
            tensor(ids, torch.long), tensor(indices, torch.long), batches, tensor(lasts, torch.long), images
        )
        return self._forward(inputs, self._cache, self._kernels)

    def _decode(self, step: Decode) -> Sequence[Sample]:
        samples, rows = step.samples, self._rows_for(len(step.samples))
        length = max(len(sample.pages[0]) for sample in samples) * PAGE_SIZE
        if self._buffers is None or self._buffers.length < length:
            length = max(_SHORTEST_TABLES, 1 << (length - 1).bit_length())
            self._buffers = _DecodeBuffers(self._most_rows, length, self._burst, self._cache.windows, self._device)
            if self._graphs:
                self._graphs.clear()
        buffers, sampler = self._buffers, self._sampler(samples)
        buffers.seat(step, rows)
        sampler.seat(samples)
        one_step = partial(self._decode_step, buffers, sampler, rows)
        for _ in range(step.steps):
            self._graphs.run(rows, sampler, one_step) if self._graphs else one_step()
        results = (own[: len(samples), : step.steps].tolist() for own in (buffers.tokens, buffers.logprobs))
        for sample, tokens, logprobs in zip(samples, *results, strict=True):
            count = len(tokens) - tokens.count(_NOT_DRAWN)
            sample.extend(tokens[:count], logprobs[:count])
        return samples

    def _decode_step(self, buffers: "_DecodeBuffers", sampler: Sampler, rows: int) -> None:
        """A row that has ended, or that only pads the batch, goes on computing. It writes to no page of a sample's."""
        newest, index, lag, live = buffers.state[:, :rows]
        inputs = Inputs(newest, index - lag, buffers.batches(rows))
        tokens, logprobs, ends = sampler(self._forward(inputs, self._cache, self._kernels))
        buffers.tokens[:rows].index_copy_(1, buffers.column, tokens.masked_fill(live == 0, _NOT_DRAWN)[:, None])
        buffers.logprobs[:rows].index_copy_(1, buffers.column, logprobs[:, None])
        buffers.column += 1
        newest.copy_(tokens)
        index += live.masked_fill_(ends, 0)


class _DecodeBuffers:
    """The static tensors of up to `rows` samples of up to `length` tokens.

    Attributes:
        state: [4, rows] each sample's newest token, that token's index, the sample's `position_lag`, and 1 while it
            has not ended.
        tokens: [rows, burst] the tokens drawn, and `logprobs` theirs. `column` counts the steps of the burst.
    """

    def __init__(self, rows: int, length: int, burst: int, windows: Sequence[int | None], device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.length, self._windows, self._most_parts = length, windows, tables.most_parts(length)
        self.state, self.column = zeros(4, rows, dtype=torch.long), zeros(1, dtype=torch.long)
        self.tokens, self.logprobs = zeros(rows, burst, dtype=torch.long), zeros(rows, burst, dtype=torch.float32)
        self._pages, self._parts = zeros(len(windows), rows, length // PAGE_SIZE), zeros(len(windows), rows, 2)
        self._tiles, self._counts = zeros(len(windows), 2, rows * self._most_parts, 6), zeros(len(windows), 2, 1)

    def seat(self, step: Decode, rows: int) -> None:
        """Fill the first `rows` rows with the step's samples, and the rest of those with idle ones."""
        samples = step.samples
        state, parts = np.zeros((4, rows), np.int64), np.zeros((rows, 2), np.int32)
        state[:, : len(samples)] = np.array([(s.tokens[-1], s.cached, s.position_lag, 1) for s in samples]).T
        indices, prompts = state[1, : len(samples)], np.array([sample.start for sample in samples])
        ends = indices + np.minimum(step.steps, [sample.remaining for sample in samples])
        self.state[:, :rows] = torch.from_numpy(state)
        self.column.zero_()
        for group, window in enumerate(self._windows):
            pages = tables.page_table(samples, group, rows, self._pages.shape[2])
            *tiles, parts[: len(samples)] = tables.decode_tiles(
                pages[: len(samples)], prompts, _first_key(indices, window), ends
            )
            self._pages[group, :rows], self._parts[group, :rows] = torch.from_numpy(pages), torch.from_numpy(parts)
            for kind, table in enumerate(tiles):
                self._tiles[group, kind, : len(table)] = torch.from_numpy(table)
                self._counts[group, kind].fill_(len(table))

    def batches(self, rows: int) -> list[PagedBatch]:
        """Each group's tables for the step at which the samples now stand."""
        index, live = self.state[1, :rows], self.state[3, :rows]
        batches, ends = [], (index + 1).int()
        for group, window in enumerate(self._windows):
            pages = self._pages[group, :rows]
            slots = (pages.gather(1, index[:, None] // PAGE_SIZE)[:, 0] * PAGE_SIZE + index % PAGE_SIZE) * live
            firsts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
            tiles = [
                Tiles(self._tiles[group, kind, : rows * self._most_parts], self._counts[group, kind], queries)
                for kind, queries in enumerate((tables.SHARED_TILE, 1))
            ]
            batches.append(
                PagedBatch(pages, slots.int(), firsts, ends, tiles, self._parts[group, :rows], self._most_parts)
            )
        return batches


def _first_key(indices: tables.IntArray, window: int | None) -> tables.IntArray:
    return np.maximum(0, indices + 1 - window) if window else np.zeros_like(indices)
