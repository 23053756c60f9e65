"""Samples a group of completions for each prompt and scores them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.batch import Batch
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode, Reward
from nemo_rl.environments.registry import Environments
from nemo_rl.generation.interface import Completion, Generator, Request, Sampling
from nemo_rl.metrics import Count, Mean, Metrics

TRAINING, VALIDATION, EVALUATION, EXTRA = range(4)
"""The purposes of a sample, which keep their seeds apart. `EXTRA` is for a step's further samples."""
_PART = "reward/"
_MEANS = {"age": "avg_trajectory_age", "turns": "mean_turns"}


@dataclass(frozen=True)
class Rollout:
    """`batch` has the sampled ids, `generation_logprobs`, `group` and `rewards`, which are NaN where scoring failed."""

    batch: Batch
    episodes: list[Episode]

    def answers(self, prompts: Sequence[Prompt]) -> bool:
        """Whether its groups are for these prompts."""
        groups, rows = self.batch.samples["group"].tolist(), self.batch.rows("token_ids")
        return max(groups) + 1 == len(prompts) and all(
            row[: len(prompts[group].token_ids)].tolist() == list(prompts[group].token_ids)
            and (not prompts[group].images or episode.source == prompts[group].source)  # ids do not tell images apart
            for group, row, episode in zip(groups, rows, self.episodes, strict=True)
        )

    def metrics(self) -> Metrics:
        rewards = self.batch.samples["rewards"]
        failures, samples = int(rewards.isnan().sum()), len(rewards)
        optional: Metrics = {
            _MEANS.get(name, name): Mean(float(own.nansum()), int((~own.isnan()).sum()))
            for name, own in self.batch.samples.items()
            if name in _MEANS or name.startswith(_PART)
        }
        return optional | {
            "reward": Mean(float(rewards.nansum()), samples - failures),
            "reward_failures": Count(failures),
            "mean_gen_tokens_per_sample": Mean(int(self.batch.mask.sum()), samples),
            "truncation_rate": Mean(sum(episode.finish_reason == "length" for episode in self.episodes), samples),
        }

    def validation_metrics(self) -> Metrics:
        names = {"reward": "accuracy", "mean_gen_tokens_per_sample": "avg_length"}
        return {names.get(name, name): value for name, value in self.metrics().items()}

    def records(self) -> list[dict[str, Any]]:
        return list(self.each_record())

    def each_record(self) -> Iterator[dict[str, Any]]:
        """A plain dict for each sample, as the run's folder keeps them. As lists, tokens take ten times the memory."""
        batch = self.batch
        names = [name for name in ("rewards", "advantages", "group", "age", "turns") if name in batch.samples]
        rows = map(batch.rows, ("token_ids", "token_loss_mask", "generation_logprobs"))
        for index, (episode, ids, mask, logprobs) in enumerate(zip(self.episodes, *rows, strict=True)):
            yield {
                "content": [message.get("content") for message in episode.messages],
                **{name: batch.samples[name][index].item() for name in names},
                "finish_reason": episode.finish_reason,
                "token_ids": ids.tolist(),
                "token_loss_mask": mask.int().tolist(),
                "generation_logprobs": logprobs.tolist(),
            }


def batch_of_groups(requests: Sequence[Request], groups: Sequence[Sequence[Completion]]) -> Batch:
    """Each prompt with each of its completions, exactly as they were sampled."""
    drawn = [(index, requests[index].prompt, completion) for index, group in enumerate(groups) for completion in group]
    return Batch.from_lists(
        [np.array([*prompt, *completion.token_ids], np.int32) for _, prompt, completion in drawn],
        [np.arange(len(prompt) + len(completion.token_ids)) >= len(prompt) for _, prompt, completion in drawn],
        group=[index for index, _, _ in drawn],
        images=[requests[index].images for index, _, _ in drawn],
        generation_logprobs=[np.array([0] * len(prompt) + own.logprobs, np.float32) for _, prompt, own in drawn],
    )


def sample_seeds(seed: int, key: tuple[int, ...], samples: int) -> list[int]:
    """The seeds of one prompt's samples. `key` starts with a purpose, and ends in the prompt's position."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(samples, np.uint64).tolist()


def new_tokens(policy: PolicyConfig, length: int) -> int:
    """The most tokens in a reply to `length` tokens."""
    room = policy.max_total_sequence_length - length
    return min(room, policy.generation.max_new_tokens or room)


def reward_columns(scores: Sequence[Reward]) -> dict[str, torch.Tensor]:
    """A batch's `rewards`, and a field for each part of them."""
    columns = {"rewards": [score.total for score in scores]}
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        columns[_PART + name] = [score.parts.get(name) for score in scores]
    return {
        name: torch.tensor([math.nan if x is None else x for x in column], dtype=torch.float64)
        for name, column in columns.items()
    }


class SingleTurn:
    """Asks once and scores the reply, with whatever weights the generator has."""

    def __init__(
        self, policy: PolicyConfig, generator: Generator, environments: Environments, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._policy, self._generator, self._environments, self._tokenizer = policy, generator, environments, tokenizer

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling
    ) -> Callable[[], Rollout]:
        """For each prompt, one sample for each of its seeds. The function returned needs no generator."""
        requests = [
            Request(prompt.token_ids, own, new_tokens(self._policy, len(prompt.token_ids)), prompt.images)
            for prompt, own in zip(prompts, seeds, strict=True)
        ]
        return partial(self._score, prompts, requests, self._generator.generate(requests, sampling))

    def _score(self, prompts: Sequence[Prompt], requests: list[Request], groups: list[list[Completion]]) -> Rollout:
        batch = batch_of_groups(requests, groups)
        drawn = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
        # As arrays: in a list, transformers checks the type of each id, which takes longer than decoding it.
        texts = (self._tokenizer.decode(np.array(own.token_ids, int), skip_special_tokens=True) for _, own in drawn)
        episodes = [
            Episode(
                env_name=prompt.env_name,
                messages=[*prompt.messages, {"role": "assistant", "content": text}],
                columns=prompt.columns,
                finish_reason=completion.finish_reason,
                completion_ids=completion.token_ids,
                source=prompt.source,
            )
            for (prompt, completion), text in zip(drawn, texts, strict=True)
        ]
        batch.samples |= reward_columns(self._environments.score_parts(episodes))
        return Rollout(batch, episodes)
