"""The tokenised examples that a dataset gives to an algorithm. In each, `source` is the row's `file:line`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from nemo_rl.batch import Image

type Kind = Literal["prompt", "conversation", "pair", "safety pair", "labelled solution", "labelled completion"]
"""The kind of example that an algorithm trains on. A labelled solution is a `Conversation` with step labels.

A labelled completion is a `Conversation` with one label, or a `Pair`, whose chosen side is the good one.
"""


@dataclass
class Prompt:
    """A prompt to generate from, with what the environment `env_name` needs to score the replies.

    An agent writes its own prompts from `columns`, so its rows have no ids and no messages.
    """

    token_ids: list[int]
    messages: list[dict[str, Any]]
    columns: dict[str, Any]
    """The row's columns. An answer from a column of another name is added as `ground_truth`: text, as typed."""
    env_name: str
    source: str
    tools: list[dict[str, Any]] | None = None
    images: tuple["Image", ...] = ()
    index: int = field(default=-1, compare=False)
    """Its place in the training data, if a `BatchSampler` drew it."""


@dataclass
class Conversation:
    """A conversation to train on. `cut` says whether it was truncated to the maximum length."""

    token_ids: list[int]
    loss_mask: list[bool]
    """Entry i says whether token i is trained on. The first never is, as nothing predicts it."""
    source: str
    cut: bool = False
    labels: tuple[bool, ...] = ()
    """In a labelled solution, whether the step that ends at each trained token is right. In a labelled
    completion, whether the reply is good."""
    images: tuple["Image", ...] = ()


@dataclass
class Pair:
    """A preference pair. Each side is a whole conversation, including the prompt."""

    chosen: Conversation
    rejected: Conversation
    source: str
    safe: tuple[bool, ...] = ()
    """In a safety pair, whether each reply is harmless. The chosen one is the safer."""

    @property
    def cut(self) -> bool:
        return self.chosen.cut or self.rejected.cut


@dataclass
class Dropped:
    """Takes the place of a row that is well formed but cannot be used, such as a prompt that is too long."""

    source: str
    reason: str
    """Text that is the same for all rows with this cause, so that they can be counted together."""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}" + (f" ({self.detail})" if self.detail else "")


type Example = Prompt | Conversation | Pair


class Unusable(Exception):
    """Drops the row that is being read. Its arguments are the `reason` and, optionally, the `detail` of `Dropped`."""
