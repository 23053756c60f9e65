"""What is scored, and the two kinds of thing that score it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nemo_rl.data.answers import answer_text
from nemo_rl.data.examples import Unusable
from nemo_rl.data.readers.rows import BadRow
from nemo_rl.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

type MessageLog = list[dict[str, Any]]


@dataclass(frozen=True)
class Episode:
    """One finished sample.

    Attributes:
        messages: the prompt's messages, and then the assistant's reply as text.
        columns: the columns of the data row, with the reference answer as `ground_truth`.
        source: the row's `file:line`, for messages.
    """

    env_name: str
    messages: MessageLog
    columns: dict[str, Any]
    finish_reason: Literal["stop", "length"]
    completion_ids: list[int]
    source: str

    @property
    def reply(self) -> str:
        return self.messages[-1]["content"]

    def ground_truth(self) -> str:
        """The reference answer as text, for the environments that cannot do without one."""
        value = self.columns.get("ground_truth")
        if (text := answer_text(value)) is None:
            raise UserError(
                f"{self.source}: the `{self.env_name}` environment needs a reference answer, "
                f"and this row has {value!r:.80}; fill it in, or set `output_key` to the column that holds it"
            )
        return text.strip()

    def read[T](self, reader: Callable[[dict[str, Any]], T]) -> T:
        """What one of `nemo_rl.data.tasks`' readers finds in the row."""
        try:
            return reader(self.columns)
        except (BadRow, Unusable) as error:
            raise UserError(f"{self.source}: {error.args[0]}") from error


class Reward(NamedTuple):
    """None is a failure."""

    total: float | None
    parts: dict[str, float | None]
    """Each of `reward_functions` by its name, before weighting. Empty for an environment with one reward."""


class Scorer(ABC):
    """How a run sees an environment."""

    @abstractmethod
    def score(self, episodes: list[Episode]) -> list[float | None]:
        """One finite reward for each episode, or None where it could not be scored."""

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        return [Reward(total, {}) for total in self.score(episodes)]

    def close(self) -> None:  # noqa: B027
        """End the scorer's processes, if it has any."""


class EnvironmentReturn[Metadata](NamedTuple):
    """The result of a step, with one entry for each conversation in every field.

    Only `rewards` and `terminateds` are read. Each is a tensor, an array or a list.
    """

    observations: list[dict[str, str]]
    metadata: list[Metadata]
    next_stop_strings: list[list[str] | None] | list[None]
    rewards: "Tensor | list[float] | list[float | None]"
    terminateds: "Tensor | list[bool]"
    answers: list[str | None] | None = None


class EnvironmentInterface[Metadata](ABC):
    """A user's environment, named by `env.<name>.class_path`. Its constructor is given `env.<name>.cfg`."""

    @abstractmethod
    def step(self, message_log_batch: list[MessageLog], metadata: list[Metadata]) -> EnvironmentReturn[Metadata]:
        """Score each conversation's last message. `metadata` holds the columns of each one's data row."""
