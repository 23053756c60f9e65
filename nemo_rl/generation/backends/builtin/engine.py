"""Continuous batching: prompts are read once, samples decode together, and each that ends makes room for another."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nemo_rl.config.schema.generation import BuiltinConfig
from nemo_rl.generation.backends.builtin.attention import Decode, Prefill
from nemo_rl.generation.backends.builtin.cache import Pool, probe
from nemo_rl.generation.backends.builtin.memory import Plan, plans
from nemo_rl.generation.backends.builtin.samples import Group, Sample, extend, scene_of
from nemo_rl.generation.interface import Sampling
from nemo_rl.generation.stopping import StopRule

_PREFILL_TOKENS = 2048
"""Prompts share a forward pass up to this many tokens, which bounds activations. A longer prompt goes alone."""


class Engine:
    """Runs a model that was built with our attention hook. It keeps no keys or values between calls."""

    def __init__(self, model: Any, device: torch.device, limits: BuiltinConfig, stop: StopRule) -> None:
        self._model = model
        self._device = device
        self._limits = limits
        self._stop = stop
        self._layers = probe(model, device)

    def complete(self, groups: Sequence[Group], sampling: Sampling) -> Iterator[None]:
        """Extend every sample until it ends, with a pause after each forward pass."""
        token_bytes = sum(layer.token_bytes for layer in self._layers)
        # A list, so that a request that cannot fit is refused before any work is done.
        for wave, plan in list(plans(groups, token_bytes, self._limits)):
            yield from self._run(deque(wave), plan, sampling)

    def _run(self, waiting: deque[Group], plan: Plan, sampling: Sampling) -> Iterator[None]:
        prompts = Pool[Group](self._layers, plan.prompts, plan.prompt_length, self._device)
        running = Pool[Sample](self._layers, plan.samples, plan.sample_length, self._device)
        ready: deque[Sample] = deque()  # these have their prompt in the cache and their first token, but no row
        while waiting or prompts.owners:
            if admitted := _admit(waiting, prompts.free, running.free - len(ready)):
                self._prefill(admitted, prompts, sampling)
                ready.extend(sample for group in admitted for sample in group.unfinished())
            else:
                while ready and running.free:
                    running.owners.append(ready.popleft())
                self._decode(prompts, running, sampling)
                running.retain(lambda sample: not sample.finish_reason)
            prompts.retain(Group.unfinished)
            yield

    def _prefill(self, groups: list[Group], prompts: Pool[Group], sampling: Sampling) -> None:
        prompts.owners += groups
        lengths = [len(group.prompt) for group in groups]
        ends = self._tensor(lengths).cumsum(0) - 1
        scene = scene_of(groups, self._device)
        logits = self._model(
            input_ids=self._tensor([token for group in groups for token in group.prompt])[None],
            position_ids=self._tensor([position for length in lengths for position in range(length)])[None],
            use_cache=False,
            logits_to_keep=ends,
            attender=Prefill(prompts, lengths, scene.ahead(self._model.config) if scene else ()),
            **({"scene": scene} if scene else {}),
        ).logits[0]
        if len(logits) > len(ends):  # a model that ignores `logits_to_keep`
            logits = logits[ends]
        for group, row in zip(groups, logits, strict=True):
            extend(group.samples, row[None], sampling, self._stop)

    def _decode(self, prompts: Pool[Group], running: Pool[Sample], sampling: Sampling) -> None:
        logits = self._model(
            input_ids=self._tensor([sample.token_ids[-1] for sample in running.owners])[:, None],
            position_ids=self._tensor([sample.position for sample in running.owners])[:, None],
            use_cache=False,
            logits_to_keep=1,
            attender=Decode(prompts, running, self._device),
        ).logits
        extend(running.owners, logits[:, -1], sampling, self._stop)

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _admit(waiting: deque[Group], prompt_rows: int, sample_rows: int) -> list[Group]:
    """Take the groups for one prefill: as many as will fill the free sample rows, the last perhaps with a part."""
    admitted: list[Group] = []
    tokens = 0
    while waiting and len(admitted) < prompt_rows and sample_rows > 0:
        tokens += len(waiting[0].prompt)
        if admitted and tokens > _PREFILL_TOKENS:
            break
        admitted.append(waiting.popleft())
        sample_rows -= len(admitted[-1].samples)
    return admitted
