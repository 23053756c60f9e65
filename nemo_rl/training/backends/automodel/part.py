"""What one rank holds of a model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Part:
    """A model after it has been cut and sharded.

    Attributes:
        model: the Hugging Face model, less the modules of other pipeline stages.
        head: its output layer, on the last stage.
        tensors: master weights and stored buffers, each once, by `state_dict` name.
        tied: the names of an embedding and of a head that should be one tensor with it but cannot be. That head is a
            mirror: it gets the embedding's gradient and so its value, and is neither saved nor counted.
    """

    model: Any
    head: Any
    tensors: dict[str, Tensor]
    tied: tuple[str, str] | None

    @property
    def own(self) -> dict[str, Tensor]:
        """`tensors` without the mirror."""
        return {name: tensor for name, tensor in self.tensors.items() if not (self.tied and name == self.tied[1])}
