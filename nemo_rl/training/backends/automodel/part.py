"""The part of a model that one rank holds."""

from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor


@dataclass(frozen=True)
class ModelPart:
    """A model after it has been split into pipeline stages and sharded.

    Attributes:
        model: the Hugging Face model, without the modules of other pipeline stages.
        head: its output layer on the last stage, and None on the others.
        tensors: the master weights and stored buffers, each once, by `state_dict` name.
        tied: the names of an embedding and a head that should be one tensor but cannot be, as under PP. The head is
            then a mirror: it gets the same gradient, and so keeps the same value, but is neither saved nor counted.
        packed: the true shapes of those of `tensors` that are packed in NF4.
    """

    model: Any
    head: Any
    tensors: dict[str, Tensor]
    tied: tuple[str, str] | None
    packed: dict[str, Size]

    @property
    def own(self) -> dict[str, Tensor]:
        """`tensors` without the mirror of a tied embedding."""
        return {name: tensor for name, tensor in self.tensors.items() if not (self.tied and name == self.tied[1])}
