"""Samples a group of completions for each prompt and scores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.batch import Batch
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode
from nemo_rl.environments.registry import Environments
from nemo_rl.generation.interface import Completion, Generator, Request, Sampling
from nemo_rl.metrics import Count, Mean, Metrics
from nemo_rl.training.interface import Weights

TRAINING, VALIDATION, EVALUATION = 0, 1, 2
"""The purposes of a sample, which keep their seeds apart."""


@dataclass(frozen=True)
class Rollout:
    """`batch` has the sampled ids, `generation_logprobs`, `group` and `rewards`, which are NaN where scoring failed."""

    batch: Batch
    episodes: list[Episode]

    def metrics(self) -> Metrics:
        rewards = self.batch.samples["rewards"]
        failures, samples = int(rewards.isnan().sum()), len(rewards)
        return {
            "reward": Mean(float(rewards.nansum()), samples - failures),
            "reward_failures": Count(failures),
            "mean_gen_tokens_per_sample": Mean(int(self.batch.mask.sum()), samples),
            "truncation_rate": Mean(sum(episode.finish_reason == "length" for episode in self.episodes), samples),
        }

    def records(self) -> list[dict[str, Any]]:
        """One plain dict for each sample, as the run's folder keeps them."""
        batch = self.batch
        columns: dict[str, list[Any]] = {
            "content": [[message.get("content") for message in episode.messages] for episode in self.episodes],
            **{
                name: batch.samples[name].tolist()
                for name in ("rewards", "advantages", "group")
                if name in batch.samples
            },
            "finish_reason": [episode.finish_reason for episode in self.episodes],
            "token_ids": [row.tolist() for row in batch.rows("token_ids")],
            "token_loss_mask": [row.int().tolist() for row in batch.rows("token_loss_mask")],
            "generation_logprobs": [row.tolist() for row in batch.rows("generation_logprobs")],
        }
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def batch_of_groups(requests: Sequence[Request], groups: Sequence[Sequence[Completion]]) -> Batch:
    """Each prompt with each of its completions, exactly as they were sampled."""
    drawn = [(index, requests[index].prompt, completion) for index, group in enumerate(groups) for completion in group]
    return Batch.from_lists(
        [[*prompt, *completion.token_ids] for _, prompt, completion in drawn],
        [[False] * len(prompt) + [True] * len(completion.token_ids) for _, prompt, completion in drawn],
        group=[index for index, _, _ in drawn],
        generation_logprobs=[[0.0] * len(prompt) + completion.logprobs for _, prompt, completion in drawn],
    )


def sample_seeds(seed: int, key: tuple[int, ...], samples: int) -> list[int]:
    """The seeds of one prompt's samples. `key` starts with a purpose, and ends in the prompt's position."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(samples, np.uint64).tolist()


class SingleTurn:
    """Asks once and scores the reply, with whatever weights the generator has."""

    def __init__(
        self, policy: PolicyConfig, generator: Generator, environments: Environments, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._policy, self._generator, self._environments, self._tokenizer = policy, generator, environments, tokenizer

    def roll_out(self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sampling: Sampling) -> Rollout:
        """For each prompt, one sample for each of its seeds."""
        policy, requests = self._policy, []
        for prompt, own in zip(prompts, seeds, strict=True):
            room = policy.max_total_sequence_length - len(prompt.token_ids)
            requests.append(Request(prompt.token_ids, own, min(room, policy.generation.max_new_tokens or room)))
        groups = self._generator.generate(requests, sampling)
        batch = batch_of_groups(requests, groups)
        drawn = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
        texts = self._tokenizer.batch_decode(
            [completion.token_ids for _, completion in drawn], skip_special_tokens=True
        )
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
        rewards = [math.nan if reward is None else reward for reward in self._environments.score(episodes)]
        batch.samples["rewards"] = torch.tensor(rewards, dtype=torch.float64)
        return Rollout(batch, episodes)


class Rollouts:
    """The rollouts of a training run."""

    def __init__(
        self, recipe: GRPORecipe, generator: Generator, environments: Environments, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._recipe, self._generator = recipe, generator
        self._turn = SingleTurn(recipe.policy, generator, environments, tokenizer)
        self._new_weights: Weights | None = None

    def update(self, weights: Weights) -> None:
        """Sample from these weights from now on. They travel when they are first needed."""
        self._new_weights = weights

    def collect(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        cfg = self._recipe.policy.generation
        sampling = Sampling(cfg.temperature, cfg.top_k, cfg.top_p)
        return self._roll_out(prompts, self._recipe.grpo.num_generations_per_prompt, sampling, (TRAINING, step))

    def validate(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        cfg = self._recipe.policy.generation
        sampling = Sampling(
            cfg.temperature if cfg.val_temperature is None else cfg.val_temperature,
            cfg.val_top_k if "val_top_k" in cfg.model_fields_set else cfg.top_k,
            cfg.val_top_p or cfg.top_p,
        )
        return self._roll_out(prompts, self._recipe.grpo.val_num_generations_per_prompt, sampling, (VALIDATION, step))

    def _roll_out(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: tuple[int, int]) -> Rollout:
        if self._new_weights is not None:
            self._generator.load_weights(self._new_weights)
            self._new_weights = None
        seeds = [sample_seeds(self._recipe.grpo.seed, (*key, index), samples) for index in range(len(prompts))]
        return self._turn.roll_out(prompts, seeds, sampling)
