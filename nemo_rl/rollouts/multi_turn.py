"""Episodes of several replies, with an environment's observations between them. Sampled ids are kept as they are."""

import bisect
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.batch import Batch
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.examples import Prompt, Unusable
from nemo_rl.data.glue import Glue
from nemo_rl.environments.interface import Episode, Interactive, MessageLog, Outcome, Reward
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Generator, Request, Sampling
from nemo_rl.rollouts.single_turn import Rollout, new_tokens, reward_columns, sample_seeds

MAX_THREADS = 256
"""`generate` blocks, so an episode needs a thread to go at its own pace. Beyond this many, episodes share threads."""


@dataclass
class _Trajectory:
    """An episode as far as it has got. `mask` and `logprobs` have an entry for each of `ids`."""

    prompt: Prompt
    environment: Interactive | None
    group: int
    seed: int
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    messages: MessageLog = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    turns: int = 0
    finish_reason: Literal["stop", "length"] = "stop"
    state: bytes | None = None
    stop_strings: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.read(self.prompt.token_ids, self.prompt.messages)

    def read(self, ids: list[int], messages: MessageLog) -> None:
        self.ids += ids
        self.mask += [False] * len(ids)
        self.logprobs += [0.0] * len(ids)
        self.messages += messages

    def reply(self, completion: Completion, text: str) -> None:
        self.ids += completion.token_ids
        self.mask += [True] * len(completion.token_ids)
        self.logprobs += completion.logprobs
        self.messages.append({"role": "assistant", "content": text})
        self.turns += 1
        self.finish_reason = completion.finish_reason

    def next_seed(self) -> int:
        """A draw depends on the seed and the position in the reply, so each turn needs a seed of its own."""
        return sample_seeds(self.seed, (self.turns,), 1)[0] if self.turns else self.seed

    def episode(self) -> Episode:
        prompt, sampled = self.prompt, [token for token, own in zip(self.ids, self.mask, strict=True) if own]
        return Episode(prompt.env_name, list(self.messages), prompt.columns, self.finish_reason, sampled, prompt.source)

    def total(self) -> float | None:
        return None if None in self.rewards else math.fsum(filter(None, self.rewards))


class MultiTurn:
    """Asks until the environment ends the episode, or turns or tokens run out. The generator must be interruptible."""

    def __init__(
        self,
        policy: PolicyConfig,
        generator: Generator,
        environments: Environments,
        tokenizer: PreTrainedTokenizerBase,
        max_turns: int,
    ) -> None:
        self._policy, self._generator, self._environments, self._tokenizer = policy, generator, environments, tokenizer
        self._max_turns = max_turns
        self._glue = Glue(tokenizer, policy.tokenizer.chat_template_kwargs)

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling
    ) -> Callable[[], Rollout]:
        """Play one episode for each of each prompt's seeds. The function returned needs no generator."""
        trajectories = [
            _Trajectory(prompt, self._environments[prompt.env_name].interactive(), group, seed)
            for group, (prompt, own) in enumerate(zip(prompts, seeds, strict=True))
            for seed in own
        ]
        interactive = [trajectory for trajectory in trajectories if trajectory.environment]
        size = math.ceil(len(interactive) / MAX_THREADS) or 1
        shares = [*itertools.batched(interactive, size), [t for t in trajectories if not t.environment]]
        threads, abandoned = futures.ThreadPoolExecutor(len(shares), "nemo_rl episode"), threading.Event()
        try:
            for done in futures.as_completed([threads.submit(self._play, s, sampling, abandoned) for s in shares]):
                done.result()
        finally:
            abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)
        return partial(self._score, trajectories)

    def _play(self, playing: Sequence[_Trajectory], sampling: Sampling, abandoned: threading.Event) -> None:
        while playing and not abandoned.is_set():
            self._reply(playing, sampling)
            stepping, playing = _by_environment(playing), []
            for environment, own in stepping.items():
                outcomes = environment.step([t.episode() for t in own], [t.state for t in own])
                playing += [t for t, outcome in zip(own, outcomes, strict=True) if self._goes_on(t, outcome)]

    def _reply(self, playing: Sequence[_Trajectory], sampling: Sampling) -> None:
        requests = [  # Neighbours with the same ids and images share a request, which an engine reads once.
            Request(list(ids), [t.next_seed() for t in alike], new_tokens(self._policy, len(ids)), images)
            for (ids, images), alike in itertools.groupby(playing, lambda t: (t.ids, t.prompt.images))
        ]
        completions = itertools.chain.from_iterable(self._generator.generate(requests, sampling))
        for trajectory, whole in zip(playing, completions, strict=True):
            completion = self._stopped(whole, trajectory.stop_strings)
            trajectory.reply(completion, str(self._tokenizer.decode(completion.token_ids, skip_special_tokens=True)))

    def _stopped(self, completion: Completion, strings: Sequence[str]) -> Completion:
        """Cut after the token that completes one of `strings`: the sample that an engine would have stopped there."""

        def holds_one(size: int) -> bool:
            text = self._tokenizer.decode(completion.token_ids[:size], clean_up_tokenization_spaces=False)
            return any(string in text for string in strings)

        if not strings or not holds_one(len(completion.token_ids)):
            return completion
        size = bisect.bisect_left(range(len(completion.token_ids)), True, lo=1, key=holds_one)
        return Completion(completion.token_ids[:size], completion.logprobs[:size], "stop")

    def _goes_on(self, trajectory: _Trajectory, outcome: Outcome) -> bool:
        trajectory.rewards.append(outcome.reward)
        if outcome.observation is None or trajectory.turns == self._max_turns:
            return False
        room = self._policy.max_total_sequence_length - len(trajectory.ids) - 1  # one token is left for the reply
        replies = sum(message["role"] == "assistant" for message in trajectory.messages)
        try:
            ids = self._glue.between(trajectory.ids, outcome.observation, replies, room)
        except Unusable as error:
            raise UserError(
                f"{trajectory.prompt.source}: an observation of env.{trajectory.prompt.env_name} cannot be written: "
                f"{': '.join(error.args)}; change the observation, or policy.tokenizer.chat_template"
            ) from error
        if ids is None:
            trajectory.finish_reason = "length"
            return False
        trajectory.read(ids, [outcome.observation])
        trajectory.state, trajectory.stop_strings = outcome.state, outcome.stop_strings
        return True

    def _score(self, trajectories: list[_Trajectory]) -> Rollout:
        for environment, own in _by_environment(trajectories).items():
            environment.tally([trajectory.total() for trajectory in own])
        episodes = [trajectory.episode() for trajectory in trajectories]
        # The other environments score all their replies at once, so that a reward can compare a prompt's samples.
        unscored = [episode for episode, t in zip(episodes, trajectories, strict=True) if not t.environment]
        late = iter(self._environments.score_parts(unscored))
        batch = Batch.from_lists(
            [trajectory.ids for trajectory in trajectories],
            [trajectory.mask for trajectory in trajectories],
            group=[trajectory.group for trajectory in trajectories],
            images=[trajectory.prompt.images for trajectory in trajectories],
            generation_logprobs=[trajectory.logprobs for trajectory in trajectories],
        )
        batch.samples |= reward_columns([Reward(t.total(), {}) if t.environment else next(late) for t in trajectories])
        batch.samples["turns"] = torch.tensor([trajectory.turns for trajectory in trajectories])
        return Rollout(batch, episodes)


def _by_environment(trajectories: Sequence[_Trajectory]) -> dict[Interactive, list[_Trajectory]]:
    found: dict[Interactive, list[_Trajectory]] = {}
    for trajectory in trajectories:
        if trajectory.environment:
            found.setdefault(trajectory.environment, []).append(trajectory)
    return found
