"""Rollout workers, which decode, score and log samples so that the driver sees only lengths, rewards and handles."""

import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster.coalescing import Coalescer
from nemo_rl.cluster.devices import usable_cpus
from nemo_rl.cluster.interface import CPUWorker
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import LoopRecipe, RolloutRecipe
from nemo_rl.environments.agents.environment import plays_chats
from nemo_rl.environments.interface import TRAINER_STATE, TrainerState
from nemo_rl.environments.registry import Environments, NoEnvironments, score_by_group, scorers_of
from nemo_rl.environments.tally import FailureTally
from nemo_rl.rollouts.rollout import RECORDED_FIELDS, Rollout
from nemo_rl.rollouts.scoring import Group, LocalScorer, groups_at_once

LARGE_STEP = 4_000_000
"""From this many tokens in a step on, they would cost the driver seconds, and rollout workers start by default."""
_MOST_BY_DEFAULT, _CORES_FOR_EACH = 8, 12
_CLOSE_S = 10
_REQUESTS = 4  # under way to one worker

type WriteRecords = Callable[[Iterable[dict[str, Any]]], None]


def why_on_driver(recipe: RolloutRecipe, names: set[str]) -> str | None:
    """Return what keeps a recipe's samples on the driver, given the environments that score them, or None."""
    if isinstance(recipe, LoopRecipe) or recipe.other_environments:
        return "this loop asks for rewards itself"
    if recipe.loop.max_rollout_turns > 1:
        return "multi-turn episodes are played there"
    for name in sorted(names):
        if plays_chats(recipe.env.get(name, EnvConfig())):
            return f"the episodes of env.{name} are played there"
        for key, _, scorer in scorers_of(name, recipe.env):
            if scorer.model_name or scorer.runs_in_driver:
                return f"{key} is {'a reward model' if scorer.model_name else 'an object in its process'}"
    return None


def wanted_workers(recipe: RolloutRecipe, names: set[str]) -> int:
    """Return the number of rollout workers for a run on Ray.

    By default a user's code, a judge and a sandbox's server get only one, since they may keep state or limit their
    requests. So does a reward that waits for the whole step, which only one could score.
    """
    if recipe.cluster.rollout_workers is not None:
        return recipe.cluster.rollout_workers
    if recipe.samples_per_step * recipe.policy.max_total_sequence_length < LARGE_STEP:
        return 0
    scorers = (scorer for name in names for scorer in scorers_of(name, recipe.env))
    local = all(built_in and config.sandbox.backend in ("bubblewrap", "none") for _, built_in, config in scorers)
    most = _MOST_BY_DEFAULT if local and score_by_group(recipe.env, names) else 1
    return max(1, min(most, usable_cpus() // _CORES_FOR_EACH))


class RolloutWorker:
    """The object in one rollout worker. With no `names`, it scores nothing."""

    def __init__(
        self, policy: PolicyConfig, configs: dict[str, EnvConfig], names: set[str], tokenizer: PreTrainedTokenizerBase
    ) -> None:
        torch.set_num_threads(1)
        self._environments = Environments(configs, names) if names else NoEnvironments({}, set())
        self._scorer = LocalScorer(policy, self._environments, tokenizer)
        self._tallies: dict[int, FailureTally] = {}  # by their rollouts' keys, since an asynchronous run's overlap

    def score(self, groups: list[Group], state: TrainerState, key: int, number: int) -> Rollout:
        """Each group is stored apart, so that a trainer fetches few samples besides its own."""
        with state.applied():
            rollout = self._scorer.score(groups, self._tallies.setdefault(key, FailureTally()), number)
        if len(groups) == 1:
            return rollout.stored()
        numbers = rollout.batch.samples["group"].tolist()
        members = itertools.groupby(range(len(numbers)), numbers.__getitem__)
        return Rollout.concatenate([rollout.select(list(own)).stored() for _, own in members])

    def conclude(self, key: int) -> None:
        self._tallies.pop(key).conclude()

    def score_each(self, calls: list[tuple[Any, ...]]) -> list[Rollout]:
        with futures.ThreadPoolExecutor(len(calls), "nemo_rl scoring") as threads:
            return list(threads.map(lambda arguments: self.score(*arguments), calls))

    def write(self, rollout: Rollout, write: WriteRecords) -> None:
        write(rollout.each_record())

    def close(self) -> None:
        self._environments.close()


class RolloutWorkers:
    """The `GroupScorer` whose work is done by rollout workers. It is a context manager."""

    def __init__(self, workers: Sequence[CPUWorker], recipe: RolloutRecipe, names: set[str], tokenizer: Any) -> None:
        self._workers, self.by_group = workers, score_by_group(recipe.env, names)
        self._threads = futures.ThreadPoolExecutor(2 * len(workers), "nemo_rl rollout worker")
        self._writes: deque[futures.Future[None]] = deque()
        # Groups that finish together travel together, since a request costs the driver more than a group does.
        # A request waits for its slowest group, so each takes only its share of those that are being scored.
        most = groups_at_once(recipe.loop.num_generations_per_prompt) // _REQUESTS
        self._score = {own: Coalescer(partial(own.call, "score_each"), _REQUESTS, most) for own in workers}
        self._writers = itertools.cycle(workers[::-1])
        try:
            arguments = RolloutWorker, recipe.policy, recipe.env, names, tokenizer
            list(self._threads.map(lambda worker: worker.create(*arguments), workers))
        except BaseException:
            self._end()
            raise
        # While an object store is nearly full, Ray has every process collect its garbage twice a minute. Most of that
        # time would go to the objects of imported libraries.
        gc.collect()  # or what is garbage by now would be kept
        gc.freeze()

    def score(self, groups: Sequence[Group], tally: FailureTally, number: int = 0) -> Rollout:
        worker = self._workers[number % len(self._workers)]
        tally.add(self._conclude, [(worker, key := id(tally))], number)
        return self._score[worker]((list(groups), TRAINER_STATE.get() or TrainerState(), key, number))

    def _conclude(self, calls: list[tuple[CPUWorker, int]]) -> None:
        for worker, key in dict.fromkeys(calls):
            worker.call("conclude", key)

    def write(self, rollout: Rollout, write: WriteRecords) -> None:
        """Have the workers take turns to `write` a rollout's records in the background. Each writes one at a time."""
        while self._writes and (self._writes[0].done() or len(self._writes) >= len(self._workers)):
            self._writes.popleft().result()
        self._writes.append(self._threads.submit(next(self._writers).call, "write", rollout, write))

    def __enter__(self) -> "RolloutWorkers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for the records that are being written, unless the user has interrupted the run."""
        try:
            if kind is None:
                for write in self._writes:
                    write.result()
            elif issubclass(kind, Exception):
                futures.wait(self._writes)
            futures.wait([self._threads.submit(worker.call, "close") for worker in self._workers], _CLOSE_S)
        finally:
            self._end()

    def _end(self) -> None:
        gc.unfreeze()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


@dataclass(frozen=True)
class RemoteRecords:
    """A rollout's records, which rollout workers can write without their coming to this process."""

    rollout: Rollout
    workers: RolloutWorkers

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.rollout.each_record()

    def write(self, write: WriteRecords) -> None:
        batch = self.rollout.batch
        logged = replace(batch, tokens={name: batch.tokens[name] for name in RECORDED_FIELDS}, images=[])
        self.workers.write(replace(self.rollout, batch=logged), write)
