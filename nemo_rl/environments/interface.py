"""The interfaces of environments: `Scorer` and `Interactive` for the run, `EnvironmentInterface` for users."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.answers import answer_text
from nemo_rl.data.readers.rows import BadRow
from nemo_rl.environments.thinking import without_thinking
from nemo_rl.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

type MessageLog = list[dict[str, Any]]


@dataclass(frozen=True)
class Episode:
    """One sample as an environment sees it: a conversation that ends in a reply, and the data row that it came from.

    Attributes:
        env_name: the environment that scores it.
        messages: the prompt's messages, and then the assistant's replies as text, with any observations between them.
        columns: the columns of the data row, with the reference answer as `ground_truth`.
        finish_reason: `length` if generation was cut off at a token limit, and otherwise `stop`.
        completion_ids: the sampled token ids.
        source: the row's `file:line`, for error messages.
        logged: what reward functions passed to `log_metric` in the call that scored it.
        extra: its entries of the columns that they passed to `log_extra`.
        prompt_end: the last tokens before the last reply, as text. A chat template may open the thinking there.
        marked_reply: the last reply with the special tokens that mark its thinking, if it has any.
        agent_rewards: what its agent returned: the total as `reward`, and any named parts.
        error: why an episode with an agent or tools has failed. It continues "the agent ...".
    """

    env_name: str
    messages: MessageLog
    columns: dict[str, Any]
    finish_reason: Literal["stop", "length"]
    completion_ids: list[int]
    source: str
    logged: dict[str, float] = field(default_factory=dict, kw_only=True)
    extra: dict[str, Any] = field(default_factory=dict, kw_only=True)
    prompt_end: str = ""
    marked_reply: str | None = None
    agent_rewards: dict[str, float] | None = None
    error: str | None = None

    @property
    def reply(self) -> str:
        """The text of the assistant's last reply."""
        return self.messages[-1]["content"]

    @property
    def answer(self) -> str:
        """The last reply without its thinking, which is what the built-in rewards grade."""
        return without_thinking(self.marked_reply or self.reply, self.prompt_end)

    def ground_truth(self) -> str:
        """Return the reference answer as text. Raises `UserError` if the row has none."""
        value = self.columns.get("ground_truth")
        if (text := answer_text(value)) is None:
            raise UserError(
                f"{self.source}: the `{self.env_name}` environment needs a reference answer, "
                f"and this row has {value!r:.80}; fill it in, or set `output_key` to the column that holds it"
            )
        return text.strip()

    def reference[T](self, parse: Callable[[str], T]) -> T:
        """Parse the reference answer. A `ValueError` from `parse` becomes a `UserError` with the row's location."""
        try:
            return parse(self.ground_truth())
        except ValueError as error:
            raise UserError(f"{self.source}: {error}") from error

    def read[T](self, reader: Callable[[dict[str, Any]], T]) -> T:
        """Parse the row with a reader from `data.formats.tasks`. A bad row raises a `UserError` with its location."""
        try:
            return reader(self.columns)
        except (BadRow, Unusable) as error:
            raise UserError(f"{self.source}: {error.args[0]}") from error


@dataclass(frozen=True)
class TrainerState:
    """How far training has come, for a reward function. The names are those of the class in transformers.

    Attributes:
        global_step: the number of steps before the one that the samples are for. In validation, the steps so far.
        max_steps: the most steps that the run takes, or 0 if it has no end or does not train.
        epoch: `global_step` in passes over the data.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give this state to the rewards that this thread asks for in the block."""
        token = TRAINER_STATE.set(self)
        try:
            yield
        finally:
            TRAINER_STATE.reset(token)


TRAINER_STATE: ContextVar[TrainerState | None] = ContextVar("trainer_state", default=None)


class Reward(NamedTuple):
    """An episode's reward and the parts that it is combined from. None means that scoring failed, and is not 0."""

    total: float | None
    parts: dict[str, float | None]
    """The unweighted reward of each of `reward_functions`, by name. It is empty for an environment with one reward."""


class Scorer(ABC):
    """An environment as the run uses it: something that gives rewards to finished episodes."""

    @abstractmethod
    def score(self, episodes: list[Episode]) -> list[float | None]:
        """Return one finite reward for each episode, or None where it could not be scored.

        Under `skip_none`, one of `reward_functions` gives NaN for an episode that is not its own.
        """

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        """Like `score`, but with the parts that each reward is combined from."""
        return [Reward(total, {}) for total in self.score(episodes)]

    def interactive(self) -> "Interactive | None":
        """Return this environment's multi-turn interface, or None if its episodes end after one reply."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the scorer's processes, if it has any."""


class StepResult(NamedTuple):
    """The result of one environment step for one episode.

    A reward of None means that scoring failed. With no observation, the episode ends. `stop_strings` apply to the next
    reply.
    """

    reward: float | None
    observation: dict[str, str] | None = None
    state: bytes | None = None
    """Metadata for the next step. It stays pickled, since only the environment's process may know its classes."""
    stop_strings: Sequence[str] = ()


class Interactive(ABC):
    """A multi-turn environment, which can answer a reply with an observation and so ask for another reply."""

    @abstractmethod
    def step(self, episodes: list[Episode], states: list[bytes | None]) -> list[StepResult]:
        """Score each episode's newest reply. Each state comes from that episode's last step, and is None at first."""

    @abstractmethod
    def tally(self, rewards: list[float | None]) -> None:
        """Record the rewards of finished episodes, and raise if too many rollouts in a row have scored nothing."""


class EnvironmentReturn[Metadata](NamedTuple):
    """What `EnvironmentInterface.step` returns, as in NeMo-RL. Every field has one entry for each conversation.

    `rewards` and `terminateds` are each a tensor, an array or a list. `observations`, `metadata` and
    `next_stop_strings` are read only for conversations that go on, and `answers` is never read.
    """

    observations: list[dict[str, str]]
    metadata: list[Metadata]
    next_stop_strings: list[list[str] | None] | list[None]
    rewards: "Tensor | list[float] | list[float | None]"
    terminateds: "Tensor | list[bool]"
    answers: list[str | None] | None = None


class EnvironmentInterface[Metadata](ABC):
    """The base class of a user's environment, named by `env.<name>.class_path`.

    Its constructor is given `env.<name>.cfg`.
    """

    @abstractmethod
    def step(self, message_log_batch: list[MessageLog], metadata: list[Metadata]) -> EnvironmentReturn[Metadata]:
        """Answer each conversation's last message. `metadata` is its row's columns, or what its last step returned."""
