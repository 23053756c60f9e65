"""The episode runner, which samples and scores episodes of one turn or many.

In a multi-turn episode, an environment's observations stand between the replies. Sampled ids are never tokenised again,
so the trainer reads exactly what the engine drew. Episodes with an agent or tools are handed to `agents.py`.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.replies import ReplyParser
from nemo_rl.data.chat.turn_separator import TurnSeparator
from nemo_rl.data.examples import Prompt, Unusable
from nemo_rl.environments.interface import Episode, Interactive, MessageLog, Reward, StepResult
from nemo_rl.environments.registry import Environments
from nemo_rl.environments.thinking import is_in_a_marker
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Generator, Request, Sampling
from nemo_rl.generation.stopping import cut_at
from nemo_rl.rollouts.rollout import AGENT_COUNTS, Rollout, reward_columns
from nemo_rl.rollouts.tree import Call, batch_of_calls

if TYPE_CHECKING:
    from nemo_rl.rollouts.agents import PlayedChat

TRAINING, VALIDATION, EVALUATION, EXTRA = range(4)
"""The purposes of a sample, which keep their seeds apart. `EXTRA` is for dynamic sampling and greedy baselines."""

MAX_THREADS = 256
"""`generate` blocks, so a multi-turn episode needs a thread to go at its own pace. Beyond this many, they share."""
_PROMPT_END = 32
"""Enough of a prompt's last tokens to hold a marker that opens the reply's thinking."""


def sample_seeds(seed: int, key: tuple[int, ...], samples: int) -> list[int]:
    """Derive the seeds of one prompt's samples. `key` starts with a purpose, and ends in the prompt's position."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(samples, np.uint64).tolist()


@dataclass
class _Trajectory:
    """An episode in progress.

    Attributes:
        group: the index of its prompt.
        context: the ids that the newest reply continues: the prompt, then any earlier replies and observations.
        messages: `context` as text.
        environment: the environment that answers each reply, or None if the episode ends after its first.
        rewards: one for each turn that `environment` has answered. None is a failure.
        out_of_room: whether the episode ended because an observation did not fit the sequence length.
        state, stop_strings: what `environment` returned for the next turn.
    """

    group: int
    prompt: Prompt
    context: Sequence[int]
    messages: MessageLog
    environment: Interactive | None
    seed: int
    calls: list[Call] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    out_of_room: bool = False
    state: bytes | None = None
    stop_strings: Sequence[str] = ()

    def next_seed(self) -> int:
        """A draw depends on the seed and the position in the reply, so each turn needs a seed of its own."""
        return sample_seeds(self.seed, (len(self.calls),), 1)[0] if self.calls else self.seed

    def total_reward(self) -> float | None:
        return None if None in self.rewards else math.fsum(filter(None, self.rewards))


@dataclass
class EpisodeRunner:
    """Plays episodes with whatever weights the generator has, and scores them.

    An episode goes on until its environment ends it, or turns or tokens run out. With `max_turns` above 1 the generator
    must be interruptible. With 1, and no agent or tools, every request goes into one `generate` call on the caller's
    thread, so the rollout repeats bit for bit. A runner with agents or tools must be closed.
    """

    policy: PolicyConfig
    generator: Generator
    environments: Environments
    tokenizer: PreTrainedTokenizerBase
    max_turns: int = 1
    add_bos: bool | None = None

    def __post_init__(self) -> None:
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self._markers = {index for index in special & added.keys() if is_in_a_marker(added[index].content)}
        self._unshown, self._parser = special - self._markers, ReplyParser(self.tokenizer, self.policy)
        if self.max_turns > 1:  # a single turn must work with a chat template that cannot write a second
            self._separator = TurnSeparator(self.tokenizer, self.policy.tokenizer.chat_template_kwargs)
        self._chats = None
        if chats := self.environments.chats.values():
            from nemo_rl.rollouts.agents import ChatModel, ChatRunner  # other runs need no HTTP server

            model = ChatModel(self.policy, self.tokenizer, self.generator, self.add_bos)
            self._chats = ChatRunner(self.policy, model, self.max_turns, has_agents=not all(c.tools for c in chats))

    def close(self) -> None:
        if self._chats:
            self._chats.close()

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling
    ) -> Callable[[], Rollout]:
        """Play one episode for each seed of each prompt, and return a function that scores them.

        That function does not use the generator, so the caller can first put the engine to sleep or refit it.
        """
        everyone, chats = [], self.environments.chats
        for group, (prompt, group_seeds) in enumerate(zip(prompts, seeds, strict=True)):
            environment = self.environments[prompt.env_name].interactive() if self.max_turns > 1 else None
            everyone += [
                _Trajectory(group, prompt, prompt.token_ids, prompt.messages, environment, s) for s in group_seeds
            ]
        as_chats = [(t.prompt, chats[t.prompt.env_name], t.seed) for t in everyone if t.prompt.env_name in chats]
        played = self._chats.play(as_chats, sampling) if self._chats else list
        trajectories = [trajectory for trajectory in everyone if trajectory.prompt.env_name not in chats]
        if any(trajectory.environment for trajectory in trajectories):
            self._play_on_threads(trajectories, sampling)
        elif trajectories:
            self._generate(trajectories, sampling)
        return partial(self._score, everyone, played())

    def _play_on_threads(self, trajectories: list[_Trajectory], sampling: Sampling) -> None:
        """Spread the multi-turn episodes over threads. The single-turn ones share one more."""
        interactive = [trajectory for trajectory in trajectories if trajectory.environment]
        size = math.ceil(len(interactive) / MAX_THREADS)
        shares = [*itertools.batched(interactive, size), [t for t in trajectories if not t.environment]]
        threads, abandoned = futures.ThreadPoolExecutor(len(shares), "nemo_rl episode"), threading.Event()
        try:
            for done in futures.as_completed([threads.submit(self._play, s, sampling, abandoned) for s in shares]):
                done.result()
        finally:
            abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _play(self, playing: Sequence[_Trajectory], sampling: Sampling, abandoned: threading.Event) -> None:
        """Alternate replies and environment steps until these episodes have ended, or another thread has failed."""
        while playing and not abandoned.is_set():
            self._generate(playing, sampling)
            stepping, playing = _by_environment(playing), []
            for environment, members in stepping.items():
                episodes = [self._episode(trajectory) for trajectory in members]
                results = environment.step(episodes, [trajectory.state for trajectory in members])
                playing += [t for t, e, r in zip(members, episodes, results, strict=True) if self._observe(t, e, r)]

    def _generate(self, playing: Sequence[_Trajectory], sampling: Sampling) -> None:
        """Add one reply to each trajectory. Neighbours in a group with the same context share a request's prefill."""
        requests = []
        for (_, context, images), alike in itertools.groupby(playing, lambda t: (t.group, t.context, t.prompt.images)):
            room = self.policy.max_total_sequence_length - len(context)
            limit = min(room, self.policy.generation.max_new_tokens or room)
            requests.append(Request(context, [trajectory.next_seed() for trajectory in alike], limit, images))
        completions = itertools.chain.from_iterable(self.generator.generate(requests, sampling))
        for trajectory, completion in zip(playing, completions, strict=True):
            completion = cut_at(self.tokenizer, completion, trajectory.stop_strings)
            trajectory.calls.append(Call(trajectory.context, completion, trajectory.prompt.images))

    def _episode(self, trajectory: _Trajectory) -> Episode:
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

    def _observe(self, trajectory: _Trajectory, episode: Episode, result: StepResult) -> bool:
        """Record the environment's answer to `episode`, and return whether the trajectory has another turn."""
        trajectory.rewards.append(result.reward)
        if result.observation is None or len(trajectory.calls) == self.max_turns:
            return False
        ids = [*trajectory.context, *trajectory.calls[-1].completion.token_ids]
        room = self.policy.max_total_sequence_length - len(ids) - 1  # one token is left for the reply
        replies = sum(message["role"] == "assistant" for message in episode.messages)
        try:
            separator = self._separator.between(ids, result.observation, replies, room)
        except Unusable as error:
            raise UserError(
                f"{episode.source}: an observation of env.{episode.env_name} cannot be written: "
                f"{': '.join(error.args)}; change the observation, or {self.policy.key('tokenizer')}.chat_template"
            ) from error
        if separator is None:
            trajectory.out_of_room = True
            return False
        trajectory.context, trajectory.messages = ids + separator, [*episode.messages, result.observation]
        trajectory.state, trajectory.stop_strings = result.state, result.stop_strings
        return True

    def _score(self, trajectories: list[_Trajectory], played: list["PlayedChat"]) -> Rollout:
        """Build the rollout. A multi-turn episode's reward is the sum over its turns; the others are scored here."""
        for environment, members in _by_environment(trajectories).items():
            environment.tally([trajectory.total_reward() for trajectory in members])
        remaining = iter(played)
        pairs = [(t, next(remaining) if t.prompt.env_name in self.environments.chats else None) for t in trajectories]
        episodes = [chat.episode if chat else self._episode(t) for t, chat in pairs]
        batch = batch_of_calls([(chat or t).calls for t, chat in pairs], [t.group for t in trajectories])
        # An environment gets all of its single-turn episodes at once, so that a reward can compare a prompt's samples.
        unscored = [episode for episode, t in zip(episodes, trajectories, strict=True) if not t.environment]
        scores = iter(self.environments.score_parts(unscored))
        rewards = [Reward(t.total_reward(), {}) if t.environment else next(scores) for t in trajectories]
        batch.samples |= reward_columns(rewards)
        counts = [chat.counts if chat else {"turns": len(t.calls)} for t, chat in pairs]
        for name in ("turns", *AGENT_COUNTS) if self._chats else ["turns"] * (self.max_turns > 1):
            batch.samples[name] = torch.tensor([own.get(name, 0) for own in counts])
        return Rollout(batch, episodes)


def _by_environment(trajectories: Sequence[_Trajectory]) -> dict[Interactive, list[_Trajectory]]:
    """Group the multi-turn trajectories by their environment."""
    found: dict[Interactive, list[_Trajectory]] = {}
    for trajectory in trajectories:
        if trajectory.environment:
            found.setdefault(trajectory.environment, []).append(trajectory)
    return found
