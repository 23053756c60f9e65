"""Lets a model with LoRA serve as its own reference when its start was more than the frozen weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from nemo_rl.parallel.dtensor import fill, local
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import InitialWeights


class InitialValues:
    """Keeps in host memory the values with which this rank's shards of the `trained` tensors started.

    They are read from the model's files, so they are the same after a resume.
    """

    @torch.no_grad()
    def __init__(self, spec: ModelSpec, trained: Mapping[str, Tensor]) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for name, full in InitialWeights(spec).read(trained):
            fill(initial := torch.empty_like(trained[name]), full)
            self._pairs.append((trained[name], local(initial).cpu()))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the context, the tensors have their initial values. It takes no memory on the device."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        for index, (tensor, other) in enumerate(self._pairs):
            shard = local(tensor).data  # not counted as a change, for which an engine would drop its cache
            self._pairs[index] = tensor, shard.to("cpu", copy=True)
            shard.copy_(other)
