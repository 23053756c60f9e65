"""Generation on transformers' own cache, for models whose state is more than the keys and values our hook sees."""

import copy
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from nemo_rl.generation.engines.builtin.memory import CacheBudget
from nemo_rl.generation.engines.builtin.sample import Sample, image_inputs_of
from nemo_rl.generation.engines.builtin.sampler import Sampler, rules_of
from nemo_rl.kernels.sampling import draw
from nemo_rl.models.vision import ImageInputs


class FallbackDecoder:
    """One prompt's samples at a time: they have one length, so no padding enters a recurrent state."""

    def __init__(self, model: nn.Module, device: torch.device, budget: CacheBudget) -> None:
        self._model, self._device, self._budget = model, device, budget
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._arguments else "past_key_values"
        self.sleep()

    @property
    def idle(self) -> bool:
        return not self._waiting and all(sample.done for sample in self._group)

    def check(self, sample: Sample) -> None:
        if not self._batch_size(sample):
            raise self._budget.never_fits(sample.job, self._budget.token_bytes)

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)

    def abort(self, ids: Iterable[int]) -> None:
        ids = set(ids)
        self._waiting = deque(sample for sample in self._waiting if sample.job.id not in ids)
        for sample in self._group:
            sample.done |= sample.job.id in ids

    def step(self) -> Sequence[Sample]:
        """One forward pass. Returns the samples that have a new token."""
        while (extended := next(self._work, None)) is None and self._waiting:
            self._group = [self._waiting.popleft()]
            while self._waiting and self._waiting[0].has_context_of(self._group[0]):
                self._group.append(self._waiting.popleft())
            self._work = self._complete(self._group)
        return extended or []

    def weights_changed(self, recompute: bool) -> None:
        """Nothing is kept from one prompt to the next, and a recipe that asks to recompute is refused."""

    def sleep(self) -> None:
        self._waiting: deque[Sample] = deque()
        self._group: list[Sample] = []
        self._work: Iterator[Sequence[Sample]] = iter(())

    def _batch_size(self, sample: Sample) -> int:
        sample_bytes = (len(sample.job.prompt) + sample.job.max_new_tokens - 1) * self._budget.token_bytes
        return min(self._budget.size // max(sample_bytes, 1), self._budget.max_batch_size)

    def _complete(self, group: list[Sample]) -> Iterator[Sequence[Sample]]:
        prompt, sampler = group[0].job.prompt, Sampler(rules_of(group), len(group), draw, self._device)
        logits, cache = self._forward([prompt], 0, None, image_inputs_of(group[:1], [range(len(prompt))], self._device))
        sampler.extend(group, logits.expand(len(group), -1))
        yield group
        for samples in batched((sample for sample in group if not sample.done), min(map(self._batch_size, group))):
            yield from self._decode(samples, copy.deepcopy(cache), sampler)

    def _decode(self, samples: Sequence[Sample], cache: Cache | None, sampler: Sampler) -> Iterator[Sequence[Sample]]:
        row_of, cached_rows = dict.fromkeys(samples, 0), 1  # every sample starts from the prompt's one row
        while samples := [sample for sample in samples if not sample.done]:
            if cache is None:  # the model has no cache that transformers can reorder, so it reads everything again
                logits, _ = self._forward([sample.tokens for sample in samples], 0, None)
            else:
                if len(samples) != cached_rows:
                    selection: Any = torch.tensor([row_of[sample] for sample in samples], device=self._device)
                    cache.reorder_cache(selection)
                position = len(samples[0].tokens) - 1 - samples[0].position_lag
                logits, cache = self._forward([sample.tokens[-1:] for sample in samples], position, cache)
            sampler.extend(samples, logits)
            row_of, cached_rows = {sample: row for row, sample in enumerate(samples)}, len(samples)
            yield samples

    def _forward(
        self, tokens: list[list[int]], start: int, cache: Cache | None, image_inputs: ImageInputs | None = None
    ) -> tuple[Tensor, Cache | None]:
        ids = torch.tensor(tokens, device=self._device)
        positions = torch.arange(start, start + ids.shape[1], device=self._device).expand_as(ids)
        optional = {"position_ids": positions, "logits_to_keep": 1, "use_cache": True, self._cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in self._arguments}
        output = self._model(input_ids=ids, **arguments, **({"image_inputs": image_inputs} if image_inputs else {}))
        cache = output.get(self._cache_name)
        return output.logits[:, -1], cache if isinstance(cache, Cache) else None
