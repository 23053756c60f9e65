"""What is scored, and the two kinds of thing that score it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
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
        messages: the prompt's messages, and then the assistant's replies as text, with any observations between them.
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

    def interactive(self) -> "Interactive | None":
        """The same environment turn by turn, or None if its episodes end after one reply."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the scorer's processes, if it has any."""


class Outcome(NamedTuple):
    """What an environment makes of one reply. A reward of None is a failure. With no observation, the episode ends."""

    reward: float | None
    observation: dict[str, str] | None = None
    state: bytes | None = None
    """For the next step. It is opaque, since it may hold classes that only the environment's process has imported."""
    stop_strings: Sequence[str] = ()


class Interactive(ABC):
    """An environment that can answer a reply and ask for another."""

    @abstractmethod
    def step(self, episodes: list[Episode], states: list[bytes | None]) -> list[Outcome]:
        """Judge each episode's newest reply. A state is that of the episode's last outcome, and at first None."""

    @abstractmethod
    def tally(self, rewards: list[float | None]) -> None:
        """Take note of a whole rollout's rewards, and raise if nothing has been scored for too long."""


class EnvironmentReturn[Metadata](NamedTuple):
    """The result of a step, with one entry for each conversation in every field.

    `rewards` and `terminateds` are each a tensor, an array or a list. `observations`, `metadata` and
    `next_stop_strings` are read only for conversations that go on, and `answers` never is.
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
        """Answer each conversation's last message. `metadata` is its row's columns, or what its last step returned."""
