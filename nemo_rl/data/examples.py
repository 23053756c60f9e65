"""What a dataset hands to an algorithm. `source` is where the row came from, as `file:line`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from nemo_rl.batch import Image

type Kind = Literal["prompt", "conversation", "pair", "safety pair", "labelled solution"]


@dataclass
class Prompt:
    token_ids: list[int]
    messages: list[dict[str, Any]]
    columns: dict[str, Any]
    """The row's columns. An answer from a column of another name is added as `ground_truth`: text, as typed."""
    env_name: str
    source: str
    tools: list[dict[str, Any]] | None = None
    images: tuple["Image", ...] = ()


@dataclass
class Conversation:
    token_ids: list[int]
    loss_mask: list[bool]
    """Entry i says whether token i is trained on. The first never is, as nothing predicts it."""
    source: str
    cut: bool = False
    labels: tuple[bool, ...] = ()
    """In a labelled solution, whether the step that ends at each trained token is right."""
    images: tuple["Image", ...] = ()


@dataclass
class Pair:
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
    """A sound row that cannot be used."""

    source: str
    reason: str
    """The same for all rows that are dropped alike, so that they can be counted."""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}" + (f" ({self.detail})" if self.detail else "")


type Example = Prompt | Conversation | Pair


class Unusable(Exception):
    """Raised with a reason, and optionally a detail, to drop the row at hand."""
