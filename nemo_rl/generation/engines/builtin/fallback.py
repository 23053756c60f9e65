"""Generation on transformers' own cache, for models whose state is more than the keys and values our hook sees."""

import copy
import inspect
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from nemo_rl.errors import one_line
from nemo_rl.generation.engines.builtin.memory import CacheBudget
from nemo_rl.generation.engines.builtin.sample import Sample, image_inputs_of
from nemo_rl.generation.engines.builtin.sampler import Sampler, rules_of
from nemo_rl.kernels.sampling import draw
from nemo_rl.models.quirks import takes_images
from nemo_rl.models.vision import ImageInputs

logger = logging.getLogger(__name__)

# The relative error of the logits that rounding explains. In bf16 it can also change a router's choice of experts.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.3}


class FallbackDecoder:
    """One prompt's samples at a time: they have one length, so no padding enters a recurrent state."""

    def __init__(self, model: Any, device: torch.device, budget: CacheBudget) -> None:
        self._model, self._device, self._budget = model, device, budget
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._arguments else "past_key_values"
        self._caches = self._reorders = True
        if not takes_images(model.config):  # those families' caches are tested, and images are read only once
            self._choose_caching()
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

    def _choose_caching(self) -> None:
        """Use only as much of the model's cache as gives the logits of a pass without one."""
        if (finding := self._trial()) is None:
            return
        self._reorders = False
        self._caches = self._trial() is None
        logger.warning(
            "In a trial at the start, transformers' cache for `%s` %s. The engine reads a prompt's samples again %s, "
            "which is slower.",
            *(self._model.config.model_type, finding, "whenever one ends" if self._caches else "for every token"),
        )

    def _trial(self) -> str | None:
        """Extend one prompt in three ways and drop one of them. Returns what went wrong, if anything did."""
        rows = [[*range(11, 18), *range(first, first + 4)] for first in (21, 31, 41)]
        try:
            _, cache = self._forward([rows[0][:7]], 0, None)
            _, cache = self._extend([row[:8] for row in rows], 7, cache, [0, 0, 0])
            _, cache = self._extend([row[:9] for row in rows], 8, cache, None)
            del rows[1]
            _, cache = self._extend([row[:10] for row in rows], 9, cache, [0, 2])
            logits, _ = self._extend(rows, 10, cache, None)
            expected = self._model(input_ids=torch.tensor(rows, device=self._device), use_cache=False).logits[:, -1]
        except Exception as error:  # each family's cache fails in its own way
            return f"failed with {type(error).__name__}: {one_line(str(error), 200)}"
        ours, plain = (own.float() - own.float().mean(-1, keepdim=True) for own in (logits, expected))
        error = float((ours - plain).norm() / plain.norm().clamp(min=1e-30))
        return None if error <= _TOLERANCE[self._budget.dtype] else f"gave logits that are off by {error:.2g}"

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
            kept = None if len(samples) == cached_rows else [row_of[sample] for sample in samples]
            position = len(samples[0].tokens) - 1 - samples[0].position_lag
            logits, cache = self._extend([sample.tokens for sample in samples], position, cache, kept)
            sampler.extend(samples, logits)
            row_of, cached_rows = {sample: row for row, sample in enumerate(samples)}, len(samples)
            yield samples

    def _extend(
        self, rows: list[list[int]], position: int, cache: Cache | None, kept: list[int] | None
    ) -> tuple[Tensor, Cache | None]:
        """Read each row's last token. `kept` gives each row's place in the cache, if the rows have changed."""
        if cache is None or (kept and not self._reorders):
            return self._forward(rows, 0, None)
        if kept:
            selection: Any = torch.tensor(kept, device=self._device)
            cache.reorder_cache(selection)
        return self._forward([row[-1:] for row in rows], position, cache)

    def _forward(
        self, tokens: list[list[int]], start: int, cache: Cache | None, image_inputs: ImageInputs | None = None
    ) -> tuple[Tensor, Cache | None]:
        ids = torch.tensor(tokens, device=self._device)
        positions = torch.arange(start, start + ids.shape[1], device=self._device).expand_as(ids)
        optional = {"position_ids": positions, "logits_to_keep": 1, "use_cache": self._caches, self._cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in self._arguments}
        output = self._model(input_ids=ids, **arguments, **({"image_inputs": image_inputs} if image_inputs else {}))
        cache = output.get(self._cache_name)
        return output.logits[:, -1], cache if self._caches and isinstance(cache, Cache) else None
