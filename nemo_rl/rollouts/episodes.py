"""The episode runner, which samples episodes of one turn or many, and has each group scored when it is complete.

In a multi-turn episode, an environment's observations stand between the replies. Sampled ids are never tokenised again,
so the trainer reads exactly what the engine drew. Episodes with an agent or tools are handed to `agents.py`.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.turn_separator import TurnSeparator
from nemo_rl.data.examples import Prompt, Unusable
from nemo_rl.environments.interface import Episode, StepResult
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Generator, Request, Sampling
from nemo_rl.generation.stopping import cut_at
from nemo_rl.rollouts.rollout import Rollout
from nemo_rl.rollouts.scoring import LocalScorer, PendingRollout, Replies, Trajectory, by_environment
from nemo_rl.rollouts.tree import Call
from nemo_rl.rollouts.workers import RolloutWorkers

if TYPE_CHECKING:
    from nemo_rl.rollouts.agents import PlayedChat

TRAINING, VALIDATION, EVALUATION, EXTRA = range(4)
"""The purposes of a sample, which keep their seeds apart. `EXTRA` is for dynamic sampling and greedy baselines."""

MAX_THREADS = 256
"""`generate` blocks, so a multi-turn episode needs a thread to go at its own pace. Beyond this many, they share."""

type _OnEnd = Callable[[Trajectory], None]


def sample_seeds(seed: int, key: tuple[int, ...], samples: int) -> list[int]:
    """Derive the seeds of one prompt's samples. `key` starts with a purpose, and ends in the prompt's position."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(samples, np.uint64).tolist()


@dataclass
class EpisodeRunner:
    """Plays episodes with whatever weights the generator has, and scores them.

    An episode goes on until its environment ends it, or turns or tokens run out. With `max_turns` above 1 the generator
    must be interruptible. With 1, and no agent or tools, every request goes into one `generate` call on the caller's
    thread, so the rollout repeats bit for bit. A runner with agents or tools must be closed. With `workers`, those
    score the replies in place of `environments`, and no sampled token comes to this process.
    """

    policy: PolicyConfig
    generator: Generator
    environments: Environments
    tokenizer: PreTrainedTokenizerBase
    max_turns: int = 1
    add_bos: bool | None = None
    workers: RolloutWorkers | None = None

    def __post_init__(self) -> None:
        self._scorer = LocalScorer(self.policy, self.environments, self.tokenizer, self.max_turns)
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

    def pending(self, groups: int) -> PendingRollout:
        """Return an empty rollout that will have so many groups."""
        return PendingRollout(self.workers or self._scorer, groups)

    def request(self, prompt: Prompt, seeds: Sequence[int]) -> Request:
        """Return the request for a group of single-turn episodes."""
        return Request(prompt.token_ids, seeds, self._room(prompt.token_ids), prompt.images, stored=bool(self.workers))

    def score(self, prompts: Sequence[Prompt], groups: Sequence[Sequence[Completion]]) -> Rollout:
        """Score the results of those requests."""
        rollout = self.pending(len(prompts))
        for number, replies in enumerate(map(Replies, prompts, groups)):
            rollout.add(number, replies)
        return rollout()

    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        sampling: Sampling,
        rollout: PendingRollout | None = None,
    ) -> PendingRollout:
        """Play one episode for each seed of each prompt, add each group to `rollout` or a new one, and return that.

        What is left of the scoring does not use the generator, so the caller can put the engine to sleep or refit it.
        """
        rollout = rollout or self.pending(len(prompts))
        try:
            self._sample(prompts, seeds, sampling, rollout)
        except BaseException as error:
            rollout.fail(error)
            raise
        return rollout

    def _sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling, rollout: PendingRollout
    ) -> None:
        chats, single_turn, groups = self.environments.chats, [], {}
        for number, (prompt, own) in enumerate(zip(prompts, seeds, strict=True)):
            environment = self.environments[prompt.env_name].interactive() if self.max_turns > 1 else None
            if environment or prompt.env_name in chats:
                groups[number] = [Trajectory(prompt, prompt.token_ids, prompt.messages, environment, s) for s in own]
            else:
                single_turn.append(number)

        def reply_once() -> None:
            def add(at: int, completions: Sequence[Completion]) -> None:
                rollout.add(single_turn[at], Replies(prompts[single_turn[at]], completions))

            if single_turn:
                self.generator.generate([self.request(prompts[n], seeds[n]) for n in single_turn], sampling, add)

        on_end, everyone = _counting(groups, rollout), [t for group in groups.values() for t in group]
        chatting = [t for t in everyone if not t.environment]

        def on_played(at: int, chat: "PlayedChat") -> None:
            chatting[at].chat = chat
            on_end(chatting[at])

        as_chats = [(t.prompt, chats[t.prompt.env_name], t.seed) for t in chatting]
        wait_for_chats = self._chats.play(as_chats, sampling, on_played) if self._chats else list
        if interactive := [t for t in everyone if t.environment]:
            self._play_on_threads(interactive, sampling, on_end, reply_once)
        else:
            reply_once()
        wait_for_chats()

    def _play_on_threads(
        self, trajectories: list[Trajectory], sampling: Sampling, on_end: _OnEnd, other: Callable[[], None]
    ) -> None:
        """Spread the multi-turn episodes over threads, and run `other` on one more."""
        abandoned, shares = (
            threading.Event(),
            itertools.batched(trajectories, math.ceil(len(trajectories) / MAX_THREADS)),
        )
        jobs = [*(partial(self._play, share, sampling, on_end, abandoned) for share in shares), other]
        threads = futures.ThreadPoolExecutor(len(jobs), "nemo_rl episode")
        try:
            for done in futures.as_completed(map(threads.submit, jobs)):
                done.result()
        finally:
            abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _play(
        self, playing: Sequence[Trajectory], sampling: Sampling, on_end: _OnEnd, abandoned: threading.Event
    ) -> None:
        """Alternate replies and environment steps until these episodes have ended, or another thread has failed."""
        while playing and not abandoned.is_set():
            self._generate(playing, sampling)
            stepping, playing = by_environment(playing), []
            for environment, members in stepping.items():
                episodes = [self._scorer.episode(trajectory) for trajectory in members]
                results = environment.step(episodes, [trajectory.state for trajectory in members])
                for trajectory, episode, result in zip(members, episodes, results, strict=True):
                    (playing.append if self._observe(trajectory, episode, result) else on_end)(trajectory)

    def _generate(self, playing: Sequence[Trajectory], sampling: Sampling) -> None:
        """Add one reply to each trajectory. Neighbours with the same context share a request's prefill."""
        requests = [
            Request(context, [_next_seed(trajectory) for trajectory in alike], self._room(context), images)
            for (context, images), alike in itertools.groupby(playing, lambda t: (t.context, t.prompt.images))
        ]
        completions = itertools.chain.from_iterable(self.generator.generate(requests, sampling))
        for trajectory, completion in zip(playing, completions, strict=True):
            completion = cut_at(self.tokenizer, completion, trajectory.stop_strings)
            trajectory.calls.append(Call(trajectory.context, completion, trajectory.prompt.images))

    def _room(self, context: Sequence[int]) -> int:
        """Return the most tokens that a reply to `context` may have."""
        room = self.policy.max_total_sequence_length - len(context)
        return min(room, self.policy.generation.max_new_tokens or room)

    def _observe(self, trajectory: Trajectory, episode: Episode, result: StepResult) -> bool:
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


def _next_seed(trajectory: Trajectory) -> int:
    """A draw depends on the seed and the position in the reply, so each turn needs a seed of its own."""
    return sample_seeds(trajectory.seed, (len(trajectory.calls),), 1)[0] if trajectory.calls else trajectory.seed


def _counting(groups: dict[int, list[Trajectory]], rollout: PendingRollout) -> _OnEnd:
    """Return a function to call with each episode that ends. It adds a group to the rollout when its last has."""
    numbers = {id(trajectory): number for number, group in groups.items() for trajectory in group}
    left, lock = {number: len(group) for number, group in groups.items()}, threading.Lock()

    def on_end(trajectory: Trajectory) -> None:
        with lock:
            left[number := numbers[id(trajectory)]] -= 1
            if not left[number]:
                rollout.add(number, groups[number])

    return on_end
