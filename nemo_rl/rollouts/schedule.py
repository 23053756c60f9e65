"""When each step's rollout is sampled, and with which weights. Nothing else knows synchronous from asynchronous."""

import logging
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.config.schema.recipe import RolloutRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import RunError
from nemo_rl.generation.interface import Generator, Sampling
from nemo_rl.metrics import Metrics, values
from nemo_rl.rollouts import stored
from nemo_rl.rollouts.multi_turn import MultiTurn
from nemo_rl.rollouts.single_turn import EXTRA, TRAINING, VALIDATION, Rollout, SingleTurn, sample_seeds
from nemo_rl.training.interface import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pending:
    """`version` counts the training steps behind the weights that it began with."""

    version: int
    sampled: futures.Future[object]
    scored: futures.Future[Rollout]


class Rollouts:
    """The rollouts of a training run.

    Step n's begins when step n − `steps_ahead` does, so its age never depends on how fast anything runs.
    """

    def __init__(
        self,
        recipe: RolloutRecipe,
        generator: Generator,
        environments: Environments,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self._recipe, self._generator = recipe, generator
        parts, turns = (recipe.policy, generator, environments, tokenizer), recipe.loop.max_rollout_turns
        self._turn = MultiTurn(*parts, turns) if turns > 1 else SingleTurn(*parts)
        cfg, self._group_size = recipe.policy.generation, recipe.loop.num_generations_per_prompt
        self._sampling = Sampling(cfg.temperature, cfg.top_k, cfg.top_p)
        self._threads = futures.ThreadPoolExecutor(2 * (recipe.steps_ahead + 1), "nemo_rl rollout")
        self._pending: dict[int, _Pending] = {}
        self._weights: Weights | None = None
        self._loaded = False

    def update(self, weights: Weights) -> None:
        """Sample from these weights from now on. They travel when they are first needed."""
        self._weights, self._loaded = weights, False

    def collect(self, prompts: Sequence[Prompt], step: int, upcoming: Sequence[Sequence[Prompt]] = ()) -> Rollout:
        """`upcoming` has the prompts of the next `steps_ahead` steps, as far as the run goes."""
        kept = self._pending.get(step)
        if kept and kept.scored.done() and not kept.scored.result().answers(prompts):
            logger.warning("The checkpoint's rollouts answer other prompts, so they are sampled again.")
            self._pending.clear()
        for number, own in enumerate([prompts, *upcoming], step):
            if number not in self._pending:
                self._refit()
                self._pending[number] = self._begin(own, number, version=step - 1)
        pending = self._pending.pop(step)
        rollout = pending.scored.result()
        if any(prompt.images for prompt in prompts):  # a checkpoint does not keep them
            rollout.batch.images = [prompts[group].images for group in rollout.batch.samples["group"].tolist()]
        rollout.batch.samples["age"] = torch.full((len(rollout.batch),), step - 1 - pending.version)
        return rollout

    def extra(self, prompts: Sequence[Prompt], step: int, number: int) -> Rollout:
        """A step's `number`th further rollout, with the newest weights."""
        self._refit()
        rollout = self._sample(prompts, self._group_size, self._sampling, (EXTRA, step, number))()
        rollout.batch.samples["age"] = torch.zeros(len(rollout.batch), dtype=torch.long)
        return rollout

    def greedy(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        self._refit()
        return self._sample(prompts, 1, Sampling(temperature=0), (EXTRA, step, 0))()

    def validate(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        cfg = self._recipe.policy.generation
        sampling = Sampling(
            cfg.temperature if cfg.val_temperature is None else cfg.val_temperature,
            cfg.val_top_k if "val_top_k" in cfg.model_fields_set else cfg.top_k,
            cfg.val_top_p or cfg.top_p,
        )
        self._refit()
        samples = self._recipe.loop.val_num_generations_per_prompt
        return self._sample(prompts, samples, sampling, (VALIDATION, step))()

    def check_drift(self, rollout: Rollout, trained: Metrics) -> None:
        """Raise if the sampler did not sample from the policy that was trained."""
        limit, drift = self._recipe.policy.generation.max_logprob_drift, values(trained).get("logprob_drift", 0.0)
        if limit and drift > limit * (1 + int(rollout.batch.samples["age"].max())):
            raise RunError(
                f"the sampler's log-probs differ from the trainer's by {drift:.3g} nats a token, which is more than "
                f"policy.generation.max_logprob_drift={limit:g} allows. Run `nemo-rl verify`, give the engine the "
                "trainer's precision, or raise the limit if the difference is expected"
            )

    def save(self, folder: Path, hurry: bool) -> None:
        """Keep the rollouts of later steps, whose weights no checkpoint has. In a `hurry`, only those that are done."""
        self._generator.save(folder)
        for number, pending in self._pending.items():
            # One that failed must not cost us this checkpoint. It raises when its step comes.
            if (pending.scored.done() or not hurry) and pending.scored.exception() is None:
                stored.write(folder, number, pending.version, self._settings(), pending.scored.result())

    def load(self, folder: Path) -> None:
        self._generator.load(folder)
        for number, version, rollout in stored.read(folder, self._settings()):
            if number - 1 - version <= self._recipe.steps_ahead:  # the recipe may have lowered it
                self._pending[number] = _Pending(version, _finished(None), _finished(rollout))

    def _settings(self) -> dict[str, Any]:
        """What decides a rollout, besides its prompts and weights."""
        wanted = {"temperature", "top_k", "top_p", "max_new_tokens", "stop_token_ids", "stop_strings", "ignore_eos"}
        parts = {
            self._recipe.algorithm: {"max_rollout_turns", "num_generations_per_prompt", "seed"},
            "policy": {"generation": wanted},
            "env": True,
        }
        return self._recipe.model_dump(mode="json", include=parts)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _refit(self) -> None:
        if self._loaded:
            return
        if not self._recipe.asynchrony.in_flight_weight_updates:
            for pending in self._pending.values():
                pending.sampled.result()
        assert self._weights, "`update` comes first"
        self._generator.load_weights(self._weights)
        self._loaded = True

    def _begin(self, prompts: Sequence[Prompt], step: int, version: int) -> _Pending:
        work = prompts, self._group_size, self._sampling, (TRAINING, step)
        if not self._recipe.steps_ahead:
            return _Pending(version, _finished(None), _finished(self._sample(*work)()))
        sampled = self._threads.submit(self._sample, *work)
        return _Pending(version, sampled, self._threads.submit(lambda: sampled.result()()))  # pyright: ignore[reportArgumentType]

    def _sample(
        self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: tuple[int, ...]
    ) -> Callable[[], Rollout]:
        seeds = [sample_seeds(self._recipe.loop.seed, (*key, index), samples) for index in range(len(prompts))]
        score = self._turn.sample(prompts, seeds, sampling)
        # It also empties the prefix cache, so that a resumed run, which starts with none, rounds as this one does.
        if not self._recipe.steps_ahead and self._generator.sleep():
            self._loaded = False
        return score


def _finished[T](value: T) -> futures.Future[T]:
    future: futures.Future[T] = futures.Future()
    future.set_result(value)
    return future
