"""Turns sampled groups into a `Rollout`: it decodes their replies, scores them and builds their batch."""

import contextvars
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.replies import ReplyParser
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode, Interactive, MessageLog, Reward
from nemo_rl.environments.registry import Environments
from nemo_rl.environments.tally import FailureTally
from nemo_rl.environments.thinking import is_in_a_marker
from nemo_rl.generation.interface import Completion
from nemo_rl.rollouts.rollout import AGENT_COUNTS, Rollout, reward_columns
from nemo_rl.rollouts.tree import Call, batch_of_calls

if TYPE_CHECKING:
    from nemo_rl.rollouts.agents import PlayedChat

_GROUPS_AT_ONCE, _SAMPLES_AT_ONCE = 64, 1024
_PROMPT_END = 32
"""Enough of a prompt's last tokens to hold a marker that opens the reply's thinking."""


@dataclass
class Trajectory:
    """An episode in progress.

    Attributes:
        context: the ids that the newest reply continues: the prompt, then any earlier replies and observations.
        messages: `context` as text.
        environment: the environment that answers each reply, or None if the episode ends after its first.
        rewards: one for each turn that `environment` has answered. None is a failure.
        out_of_room: whether the episode ended because an observation did not fit the sequence length.
        state, stop_strings: what `environment` returned for the next turn.
        chat: the whole episode instead, if an agent or tools have played it.
    """

    prompt: Prompt
    context: Sequence[int]
    messages: MessageLog
    environment: Interactive | None = None
    seed: int = 0
    calls: list[Call] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    out_of_room: bool = False
    state: bytes | None = None
    stop_strings: Sequence[str] = ()
    chat: "PlayedChat | None" = None

    def total_reward(self) -> float | None:
        return None if None in self.rewards else math.fsum(filter(None, self.rewards))


class Replies(NamedTuple):
    """A group of single-turn episodes, as the engine returned it."""

    prompt: Prompt
    completions: Sequence[Completion]

    def trajectories(self) -> list[Trajectory]:
        prompt, ids = self.prompt, self.prompt.token_ids
        return [
            Trajectory(prompt, ids, prompt.messages, calls=[Call(ids, own, prompt.images)]) for own in self.completions
        ]


type Group = Replies | list[Trajectory]
"""One prompt's finished episodes."""


class GroupScorer(Protocol):
    """Scores groups, in this process or on rollout workers. Any thread may call it."""

    by_group: bool
    """Whether a group may be scored as soon as it is complete. If not, a rollout's groups are scored together."""

    def score(self, groups: Sequence[Group], tally: FailureTally, number: int = 0) -> Rollout:
        """Score the groups, the first of which has this `number` in its rollout, and note failures in `tally`."""
        ...


class LocalScorer:
    """The `GroupScorer` that works in this process."""

    def __init__(
        self, policy: PolicyConfig, environments: Environments, tokenizer: PreTrainedTokenizerBase, max_turns: int = 1
    ) -> None:
        self._environments, self._max_turns = environments, max_turns
        self.by_group = environments.score_by_group(multi_turn=max_turns > 1)
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self._markers = {index for index in special & added.keys() if is_in_a_marker(added[index].content)}
        self._unshown, self._parser = special - self._markers, ReplyParser(tokenizer, policy)

    def episode(self, trajectory: Trajectory) -> Episode:
        """Return the conversation as an environment reads it, ending in the newest reply."""
        prompt, replies = trajectory.prompt, [call.completion for call in trajectory.calls]
        reply = replies[-1]
        messages = [*trajectory.messages, {"role": "assistant", "content": self._parser.text(reply.token_ids)}]
        sampled = reply.token_ids if len(replies) == 1 else [token for each in replies for token in each.token_ids]
        finish_reason = "length" if trajectory.out_of_room else reply.finish_reason
        before, marked = self._parser.decode(trajectory.context[-_PROMPT_END:]), None
        if self._markers and not self._markers.isdisjoint(reply.token_ids):
            marked = self._parser.decode([token for token in reply.token_ids if token not in self._unshown])
        return Episode(prompt.env_name, messages, prompt.columns, finish_reason, sampled, prompt.source, before, marked)

    def score(self, groups: Sequence[Group], tally: FailureTally, number: int = 0) -> Rollout:
        """A multi-turn episode's reward is the sum over its turns. The others are scored here."""
        members = [group.trajectories() if isinstance(group, Replies) else group for group in groups]
        trajectories = [trajectory for own in members for trajectory in own]
        episodes = [t.chat.episode if t.chat else self.episode(t) for t in trajectories]
        numbers = [at for at, own in enumerate(members) for _ in own]
        batch = batch_of_calls([(t.chat or t).calls for t in trajectories], numbers)
        with tally.collecting(number):
            for environment, own in by_environment(trajectories).items():
                environment.tally([trajectory.total_reward() for trajectory in own])
            unscored = [episode for episode, t in zip(episodes, trajectories, strict=True) if not t.environment]
            scores = iter(self._environments.score_parts(unscored))
        rewards = [Reward(t.total_reward(), {}) if t.environment else next(scores) for t in trajectories]
        batch.samples |= reward_columns(rewards)
        counts = [t.chat.counts if t.chat else {"turns": len(t.calls)} for t in trajectories]
        for name in ("turns", *AGENT_COUNTS) if self._environments.chats else ["turns"] * (self._max_turns > 1):
            batch.samples[name] = torch.tensor([own.get(name, 0) for own in counts])
        return Rollout(batch, episodes)


class PendingRollout:
    """A rollout whose groups are added as they finish, from any thread. Calling it waits for the whole rollout.

    It can be read once. Scorers see the context variables of the thread that made it.
    """

    def __init__(self, scorer: GroupScorer, groups: int) -> None:
        self._scorer, self._tally, self._context = scorer, FailureTally(), contextvars.copy_context()
        self._groups: list[futures.Future[Any]] = [futures.Future() for _ in range(groups)]
        """Each group, or the future of its rollout if groups are scored apart."""
        self._awaited, self._lock = dict(enumerate(self._groups)), threading.Lock()
        self._threads: futures.ThreadPoolExecutor | None = None

    def add(self, number: int, group: Group) -> None:
        """Take a finished group, unless the rollout has failed or its reader has left."""
        with self._lock:
            if not (own := self._awaited.pop(number, None)):
                return
            try:
                own.set_result(self._begin_scoring(number, group) if self._scorer.by_group else group)
            except Exception as error:  # in an engine's callback it would be lost, and the reader would wait for ever
                own.set_exception(error)

    def _begin_scoring(self, number: int, group: Group) -> futures.Future[Rollout]:
        if not self._threads:
            size = len(group.completions if isinstance(group, Replies) else group)
            self._threads = futures.ThreadPoolExecutor(groups_at_once(size), "nemo_rl scoring")
        return self._threads.submit(self._score, [group], number)

    def fail(self, error: BaseException) -> None:
        """Raise `error` in whoever waits for a group that has not been added."""
        with self._lock:
            while self._awaited:
                self._awaited.popitem()[1].set_exception(error)

    def in_parts(self, count: int) -> Iterator[Rollout]:
        """Yield the rollout as at most `count` runs of groups, in the order of the prompts, each once it is scored."""
        by_group = self._scorer.by_group
        try:
            for part in itertools.batched(self._groups, math.ceil(len(self._groups) / (count if by_group else 1))):
                groups, is_last = [own.result() for own in part], part[-1] is self._groups[-1]
                rollout = Rollout.concatenate([own.result() for own in groups]) if by_group else self._score(groups)
                if is_last:
                    self._tally.conclude()
                yield rollout
        finally:
            with self._lock:  # an asynchronous run keeps this object for steps, and must not keep a second copy in it
                self._groups, self._awaited = [], {}
            if self._threads:
                self._threads.shutdown(wait=False, cancel_futures=True)

    def __call__(self) -> Rollout:
        (whole,) = self.in_parts(1)
        return whole

    def _score(self, groups: list[Group], number: int = 0) -> Rollout:
        return self._context.copy().run(self._scorer.score, groups, self._tally, number)


def groups_at_once(size: int) -> int:
    """Return how many of a rollout's groups of this size are scored at a time. Scorers may allow fewer."""
    return max(_GROUPS_AT_ONCE, _SAMPLES_AT_ONCE // size)


def by_environment(trajectories: Sequence[Trajectory]) -> dict[Interactive, list[Trajectory]]:
    """Group the multi-turn trajectories by their environment."""
    found: dict[Interactive, list[Trajectory]] = {}
    for trajectory in trajectories:
        if trajectory.environment:
            found.setdefault(trajectory.environment, []).append(trajectory)
    return found
