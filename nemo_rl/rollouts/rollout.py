"""`Rollout`, the scored samples for a set of prompts, and the functions that build its batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nemo_rl.batch import REWARD_PART, Batch
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.stored_batch import StoredBatch
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode, Reward
from nemo_rl.generation.interface import Completion, Request
from nemo_rl.metrics import Count, Mean, Metrics, merge
from nemo_rl.rollouts.tree import Call, batch_of_calls

AGENT_COUNTS = ("agent_errors", "agent_timeouts", "agent_bad_requests", "tool_errors")
"""The per-sample fields of a run with agents or tools, whose sums are logged under the same names."""
_MEAN_METRICS = {"age": "avg_trajectory_age", "turns": "mean_turns"}
"""The per-sample fields whose means are logged, each with the name of its metric."""

RECORDED_FIELDS = ("token_ids", "token_loss_mask", "generation_logprobs")
_RECORDS_AT_ONCE = 64


class StoredEpisodes(Sequence[Episode]):
    """Episodes whose text stays in the object store until someone reads it.

    Each of `places` has an episode without its messages, row and ids, a handle to a list, and its index in that list.
    """

    def __init__(self, places: list[tuple[Episode, Handle[Sequence[Episode]], int]]) -> None:
        self.places = places

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Episode]:
        for handle, run in itertools.groupby(self.places, lambda place: place[1]):
            episodes = handle()
            yield from (episodes[index] for *_, index in run)

    def __getitem__(self, index: Any) -> Any:
        _, handle, at = self.places[index]
        return handle()[at]


@dataclass(frozen=True)
class Rollout:
    """Scored samples, both as tensors to train on and as conversations.

    Attributes:
        batch: has `token_ids`, `token_loss_mask` and `generation_logprobs` for each token. For each sample it has
            `group`, which is the index of its prompt, and `rewards`, which is NaN where scoring failed.
        episodes: each sample's messages as text, in the order of the batch.
    """

    batch: Batch
    episodes: Sequence[Episode]

    @classmethod
    def concatenate(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        """Join rollouts, whose groups stay apart. A reward's part that only some of them have is NaN in the others."""
        names, batches = dict.fromkeys(name for own in rollouts for name in own.batch.samples), []
        for batch in (own.batch for own in rollouts):
            missing = torch.full((len(batch),), torch.nan, dtype=torch.float64)
            batches.append(replace(batch, samples={name: batch.samples.get(name, missing) for name in names}))
        if not all(isinstance(batch, StoredBatch) for batch in batches):
            batches = [batch.fetched() for batch in batches]
        batch, episodes = type(batches[0]).concatenate(batches), [own.episodes for own in rollouts]
        if len(stored := [own for own in episodes if isinstance(own, StoredEpisodes)]) == len(episodes):
            return cls(batch, StoredEpisodes([place for own in stored for place in own.places]))
        return cls(batch, [episode for own in episodes for episode in own])

    def select(self, indices: Sequence[int]) -> "Rollout":
        if isinstance(self.episodes, StoredEpisodes):
            return Rollout(self.batch.select(indices), StoredEpisodes([self.episodes.places[at] for at in indices]))
        return Rollout(self.batch.select(indices), [self.episodes[at] for at in indices])

    def stored(self) -> "Rollout":
        """Return the same rollout, whose tokens and text go into the object store when a worker returns it."""
        handle = Handle.of(self.episodes)
        text = {"messages": [], "columns": {}, "completion_ids": [], "extra": {}, "marked_reply": None}
        outlines = [replace(episode, **text) for episode in self.episodes]
        places = [(outlines[outlines.index(own)], handle, at) for at, own in enumerate(outlines)]  # most are equal
        return Rollout(StoredBatch.of(self.batch), StoredEpisodes(places))

    def fetched(self) -> "Rollout":
        """Return the rollout with its batch's tokens in this process."""
        return replace(self, batch=self.batch.fetched())

    @property
    def outlines(self) -> Sequence[Episode]:
        """The episodes, but perhaps without their messages, rows and ids, which may have to be fetched."""
        stored = self.episodes
        return [episode for episode, *_ in stored.places] if isinstance(stored, StoredEpisodes) else stored

    def answers(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether this rollout was sampled from exactly these prompts, in this order."""
        groups, rows = self.batch.samples["group"].tolist(), self.batch.prompts()
        chats = AGENT_COUNTS[0] in self.batch.samples  # Those write their own prompts, and ids do not show images.
        return max(groups) + 1 == len(prompts) and all(
            (chats or row[: len(prompts[group].token_ids)].tolist() == list(prompts[group].token_ids))
            and (not (chats or prompts[group].images) or episode.source == prompts[group].source)
            for group, row, episode in zip(groups, rows, self.outlines, strict=True)
        )

    def metrics(self) -> Metrics:
        """Return the mean reward, the number of failed scores, the mean length and the truncation rate.

        The means of the reward's parts, of the samples' ages and of their turns are added if the batch has them.
        """
        rewards = self.batch.samples["rewards"]
        failures, samples = int(rewards.isnan().sum()), len(rewards)
        logged = merge({f"logged/{name}": Mean(value) for name, value in e.logged.items()} for e in self.outlines)
        optional: Metrics = {
            _MEAN_METRICS.get(name, name): Mean(float(column.nansum()), int((~column.isnan()).sum()))
            for name, column in self.batch.samples.items()
            if name in _MEAN_METRICS or name.startswith(REWARD_PART)
        }
        optional |= {n: Count(int(self.batch.samples[n].sum())) for n in AGENT_COUNTS if n in self.batch.samples}
        return optional | {
            **logged,
            "reward": Mean(float(rewards.nansum()), samples - failures),
            "reward_failures": Count(failures),
            "mean_gen_tokens_per_sample": Mean(int(self.batch.trained.sum()), samples),
            "truncation_rate": Mean(sum(episode.finish_reason == "length" for episode in self.outlines), samples),
        }

    def records(self) -> list[dict[str, Any]]:
        return list(self.each_record())

    def each_record(self) -> Iterator[dict[str, Any]]:
        """Yield a plain dict for each sample, as the run's folder stores it.

        Records are made one at a time, because tokens take ten times the memory as Python lists. The batch is not read
        until the first is asked for, so a record includes the advantages that were added in the meantime. Only a
        sample that branches has `positions` and `call_index`.
        """
        if isinstance(batch := self.batch, StoredBatch):
            for part in itertools.batched(range(len(batch)), _RECORDS_AT_ONCE):
                yield from self.select(part).fetched().each_record()
            return
        names = [name for name in ("rewards", "advantages", "group", "age", "turns") if name in batch.samples]
        rows = map(batch.rows, RECORDED_FIELDS)
        tree = {name: batch.rows(name) for name in ("positions", "call_index") if batch.has_trees}
        for index, (episode, ids, mask, logprobs) in enumerate(zip(self.episodes, *rows, strict=True)):
            branches = tree and tree["positions"][index][-1] < len(ids) - 1
            yield {
                "content": [message.get("content") for message in episode.messages],
                **{name: batch.samples[name][index].item() for name in names},
                **({"messages": episode.messages} if "turns" in names else {}),
                **({"error": episode.error} if episode.error else {}),
                "finish_reason": episode.finish_reason,
                **({"extra": episode.extra} if episode.extra else {}),
                "token_ids": ids.tolist(),
                "token_loss_mask": mask.int().tolist(),
                "generation_logprobs": logprobs.tolist(),
                **{name: values[index].tolist() for name, values in tree.items() if branches},
            }


def batch_of_groups(requests: Sequence[Request], groups: Sequence[Sequence[Completion]]) -> Batch:
    """Build a batch from the arguments and the result of one `Generator.generate` call."""
    calls = [[Call(r.prompt, reply, r.images)] for r, group in zip(requests, groups, strict=True) for reply in group]
    return batch_of_calls(calls, [index for index, group in enumerate(groups) for _ in group])


def reward_columns(scores: Sequence[Reward]) -> dict[str, torch.Tensor]:
    """Return the [samples] float64 fields `rewards` and `reward/<part>`, with NaN for a missing score."""
    columns = {"rewards": [score.total for score in scores]}
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        columns[REWARD_PART + name] = [score.parts.get(name) for score in scores]
    return {
        name: torch.tensor([math.nan if x is None else x for x in column], dtype=torch.float64)
        for name, column in columns.items()
    }
