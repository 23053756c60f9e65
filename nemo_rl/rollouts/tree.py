"""An episode's model calls, which together are a prefix tree over token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.batch import Image
from nemo_rl.generation.interface import Completion


@dataclass(frozen=True)
class Call:
    """One call of the model: the ids and images that the engine read, and what it drew."""

    prompt: Sequence[int]
    completion: Completion
    images: tuple[Image, ...] = ()
