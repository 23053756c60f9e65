"""Continuous batching on a paged KV cache: the page pool, the scheduler and the runner, put together."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nemo_rl.generation.engines.builtin.cache import KVCache, probe
from nemo_rl.generation.engines.builtin.fast_paths import build_runner
from nemo_rl.generation.engines.builtin.memory import CacheBudget
from nemo_rl.generation.engines.builtin.pages import PagePool
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.generation.engines.builtin.scheduler import Limits, Scheduler

# The tokens in a prefill, which bound its activations, and the steps in a burst. A CPU has no launches to hide, and a
# row that has ended costs it as much as any other, so it looks at the results after every step.
ON_CPU, ON_ACCELERATOR = (2048, 1), (8192, 32)
# A cache of fewer tokens is the sign of a small GPU, which has no room beside it for the activations of a long prefill.
_SMALL_CACHE, _SHORT_PREFILL = 32768, 2048


class PagedDecoder:
    """Runs a model that was built with our attention hook. The cache has memory from the first sample until `sleep`."""

    def __init__(self, model: Any, device: torch.device, budget: CacheBudget) -> None:
        self._cache, self._budget = KVCache(probe(model, device), device), budget
        sizes = ON_CPU if device.type == "cpu" else ON_ACCELERATOR
        if budget.size < _SMALL_CACHE * self._cache.token_bytes:
            sizes = min(sizes[0], _SHORT_PREFILL), sizes[1]
        self._limits = Limits(self._cache.windows, budget.max_batch_size, *sizes, budget.config.enable_prefix_caching)
        self._runner = build_runner(model, self._cache, self._limits, budget.config, f"{budget.key}.builtin_cfg")
        self._scheduler: Scheduler | None = None

    @property
    def idle(self) -> bool:
        return not (self._scheduler and (self._scheduler.waiting or self._scheduler.running))

    def check(self, sample: Sample) -> None:
        if not self._awake().fits(sample):
            raise self._budget.never_fits(sample.job, self._cache.token_bytes)

    def add(self, sample: Sample) -> None:
        self._awake().add(sample)

    def _awake(self) -> Scheduler:
        """Allocate the cache if need be. Whole pages overshoot the budget only if it holds no more than one sample."""
        if self._scheduler:
            return self._scheduler
        size, cache = self._budget.cache_bytes(), self._cache
        one_sample = self._limits.pages_for(min(size // cache.token_bytes, self._budget.max_length))
        pages = max(size // cache.page_bytes, sum(one_sample))
        cache.allocate(pages)
        self._scheduler = Scheduler(PagePool(pages), self._limits)
        return self._scheduler

    def abort(self, ids: Iterable[int]) -> None:
        if self._scheduler:
            self._scheduler.abort(ids)

    def step(self) -> Sequence[Sample]:
        """One prefill or one burst of decode steps. Returns the samples that have new tokens."""
        assert self._scheduler
        try:
            extended = self._runner.run(step := self._scheduler.schedule())
            self._scheduler.finish(step)
        except BaseException:  # pages may have been published that were never written
            self.sleep()
            raise
        return extended

    def weights_changed(self, recompute: bool) -> None:
        if self._scheduler:
            self._scheduler.weights_changed(recompute)

    def sleep(self) -> None:
        self._scheduler = None
        self._cache.free()
