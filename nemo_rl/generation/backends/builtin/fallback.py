"""Generation on transformers' own cache, for models whose state is more than the keys and values our hook sees."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from nemo_rl.config.schema.generation import BuiltinConfig
from nemo_rl.generation.backends.builtin.memory import GIB, never_fits
from nemo_rl.generation.backends.builtin.samples import Group, Sample, extend, scene_of
from nemo_rl.generation.interface import Sampling
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.vision import Scene


class FallbackEngine:
    """One group at a time: its samples have one length, so no padding enters a recurrent state."""

    def __init__(
        self, model: nn.Module, device: torch.device, limits: BuiltinConfig, stop: StopRule, token_bytes: int
    ) -> None:
        self._model = model
        self._device = device
        self._limits = limits
        self._stop = stop
        self._token_bytes = token_bytes
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._arguments else "past_key_values"

    def complete(self, groups: Sequence[Group], sampling: Sampling) -> Iterator[None]:
        """Extend every sample until it ends, with a pause after each decoding step."""
        for group, rows in [(group, self._batch_size(group)) for group in groups]:
            logits, cache = self._forward([group.prompt], 0, None, scene_of([group], self._device))
            extend(group.samples, logits, sampling, self._stop)
            for samples in batched(group.unfinished(), rows):
                yield from self._decode(samples, copy.deepcopy(cache), sampling)

    def _batch_size(self, group: Group) -> int:
        sample_bytes = (len(group.prompt) + group.max_new_tokens - 1) * self._token_bytes
        rows = int(self._limits.kv_cache_gb * GIB) // max(sample_bytes, 1)
        if not rows:
            raise never_fits(group, self._token_bytes, self._limits)
        return min(rows, self._limits.max_batch_size)

    def _decode(self, samples: Sequence[Sample], cache: Cache | None, sampling: Sampling) -> Iterator[None]:
        rows, cached_rows = [0] * len(samples), 1  # every sample starts from the prompt's one row
        while samples:
            if cache is None:  # the model has no cache that transformers can reorder, so it reads everything again
                logits, _ = self._forward([s.group.prompt + s.token_ids for s in samples], 0, None)
            else:
                if len(rows) != cached_rows:
                    selection: Any = torch.tensor(rows, device=self._device)
                    cache.reorder_cache(selection)
                logits, cache = self._forward([s.token_ids[-1:] for s in samples], samples[0].position, cache)
            extend(samples, logits, sampling, self._stop)
            rows, cached_rows = [row for row, s in enumerate(samples) if not s.finish_reason], len(samples)
            samples = [samples[row] for row in rows]
            yield

    def _forward(
        self, tokens: list[list[int]], start: int, cache: Cache | None, scene: Scene | None = None
    ) -> tuple[Tensor, Cache | None]:
        ids = torch.tensor(tokens, device=self._device)
        positions = torch.arange(start, start + ids.shape[1], device=self._device).expand_as(ids)
        optional = {"position_ids": positions, "logits_to_keep": 1, "use_cache": True, self._cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in self._arguments}
        output = self._model(input_ids=ids, **arguments, **({"scene": scene} if scene else {}))
        cache = output.get(self._cache_name)
        return output.logits[:, -1], cache if isinstance(cache, Cache) else None
