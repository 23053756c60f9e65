"""`Rollouts`, which decides when each step's samples are drawn and with which weights.

This is the only module that tells a synchronous run from an asynchronous one.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_rl.batch import Batch, Image
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.config.schema.grpo import RolloutConfig
from nemo_rl.config.schema.recipe import RolloutRecipe
from nemo_rl.config.secrets import Secrets
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import TrainerState
from nemo_rl.environments.registry import NoEnvironments
from nemo_rl.errors import RunError
from nemo_rl.generation.interface import Sampling
from nemo_rl.metrics import Count, Metrics, Step, values
from nemo_rl.rollouts import shaping, stored
from nemo_rl.rollouts.carry import Carry
from nemo_rl.rollouts.episodes import EXTRA, TRAINING, VALIDATION, EpisodeRunner, sample_seeds
from nemo_rl.rollouts.rollout import Rollout
from nemo_rl.rollouts.scoring import PendingRollout
from nemo_rl.rollouts.workers import RemoteRecords
from nemo_rl.training.interface import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pending:
    """A rollout that has been started. `version` is the number of steps that its first weights were trained for.

    `prompts` is None if the rollout was read from a checkpoint, which stores no images.
    """

    version: int
    sampled: futures.Future[object]
    scored: futures.Future[Rollout]
    prompts: Sequence[Prompt] | None = None

    def can_be_stored(self) -> bool:
        """Wait, and return whether the rollout has succeeded and a resumed run can take its images from its prompts."""
        if self.scored.exception():  # it must not cost us a checkpoint, and raises when its step comes
            return False
        batch = self.scored.result().batch
        return self.prompts is None or batch.images == _images_of(self.prompts, batch)


class Rollouts:
    """The source of an algorithm's samples: `collect` draws and scores them, and `refit` changes the weights.

    Sampling starts from the `weights` given here. In an asynchronous run, step n's rollout starts when step
    n − `recipe.steps_ahead` does, so the age of a sample never depends on how fast anything runs.
    """

    def __init__(self, recipe: RolloutRecipe, runner: EpisodeRunner, weights: Weights, secrets: Secrets) -> None:
        self._recipe, self._runner, self._generator, self._secrets = recipe, runner, runner.generator, secrets
        self.environments, self.tokenizer = runner.environments, runner.tokenizer
        cfg, self._group_size = recipe.policy.generation, recipe.loop.num_generations_per_prompt
        self._sampling = Sampling(cfg.temperature, cfg.top_k, cfg.top_p)
        self._threads = futures.ThreadPoolExecutor(2 * (recipe.steps_ahead + 1), "nemo_rl rollout")
        self._pending: dict[int, _Pending] = {}
        self._carry = Carry(recipe, runner, self._sampling) if recipe.token_budget else None
        self._has_fetched = False
        self.state_after: Callable[[int], TrainerState] = TrainerState
        """Describes the run after a number of steps, for the rewards."""
        self.refit(weights)

    def refit(self, weights: Weights) -> None:
        """Sample from these weights from now on. They are copied to the engine when it next has work."""
        self._weights, self._loaded = weights, False

    def collect(self, step: Step, *, reads_tokens: bool = True) -> Rollout:
        """Sample a group of episodes for each of the step's prompts, and score them.

        The recipe's reward shaping, dynamic sampling and overlong filtering are applied. The step gets the rollout's
        metrics, its samples for the run's folder, and a check of the engine's log-probs that runs after training.
        An algorithm that never `reads_tokens` gets a `StoredBatch` if the run has rollout workers.
        """
        cfg = self._recipe.loop
        with step.timed("generation"):
            rollout = self._carried(step, step.examples) if self._carry else self._scheduled(step)
            if isinstance(cfg, RolloutConfig) and cfg.use_dynamic_sampling:
                rollout = self._sample_dynamically(step, rollout, cfg)
            else:
                self._shape_and_log(step, rollout)
            all_tied, rollout = not rollout.batch.trained.any(), self._filtered(rollout, reads_tokens)
        self._hand_over(step, rollout, all_tied)
        return rollout

    @property
    def streams(self) -> bool:
        """Whether the trainer's devices would be idle during generation, and every sampled group is trained on."""
        cfg, recipe = self._recipe.loop, self._recipe
        dynamic = isinstance(cfg, RolloutConfig) and cfg.use_dynamic_sampling
        return not (dynamic or recipe.policy.generation.colocated.enabled or recipe.steps_ahead or self._carry)

    def stream(self, step: Step, parts: int, *, reads_tokens: bool = True) -> Iterator[Rollout]:
        """Like `collect`, but yield up to `parts` runs of groups, each while later ones may still be generating.

        The parts are the same in every run, and come in the order of the prompts. More than one needs `streams`.
        """
        if parts == 1 or self._pending:
            yield self.collect(step, reads_tokens=reads_tokens)
            return
        key, done, all_tied = (TRAINING, step.number), [], True
        with step.timed("generation"), self._state(key).applied():
            self._load_weights()
            pending = self._runner.pending(len(step.examples))
        work = step.examples, self._group_size, self._sampling, key, pending
        sampled, scored = self._threads.submit(self._sample, *work), pending.in_parts(parts)
        while True:
            with step.timed("generation"):
                if (rollout := next(scored, None)) is None:
                    sampled.result()
                    break
                rollout.batch.samples["age"] = torch.zeros(len(rollout.batch), dtype=torch.long)
                rollout.batch.samples["group"] += sum(len(own.batch) for own in done) // self._group_size
                self._shape_and_log(step, rollout)
                all_tied &= not rollout.batch.trained.any()
                done.append(self._filtered(rollout, reads_tokens))
            yield done[-1]
        self._hand_over(step, Rollout.concatenate(done), all_tied)

    def _filtered(self, rollout: Rollout, reads_tokens: bool) -> Rollout:
        if isinstance(cfg := self._recipe.loop, RolloutConfig) and cfg.overlong_filtering:
            rollout.batch.mask_out(shaping.truncated(rollout))
        if not (self._runner.workers and (reads_tokens or self._recipe.policy.router_replay.enabled)):
            return rollout
        if not self._has_fetched:
            logger.info("This recipe computes values for each token on the driver, which fetches each step's tokens.")
            self._has_fetched = True
        return rollout.fetched()

    def _hand_over(self, step: Step, rollout: Rollout, all_tied: bool) -> None:
        """Give the step what it logs and checks when it ends."""
        step.why_untrained = partial(self._why_untrained, step, rollout, all_tied)
        step.samples = RemoteRecords(rollout, workers) if (workers := self._runner.workers) else rollout.each_record()
        step.check = partial(self.check_drift, int(rollout.batch.samples["age"].max()))

    def sample(self, prompts: Sequence[Prompt], samples: int, step: int, draw: int, *, greedy: bool = False) -> Rollout:
        """Sample and score with the newest weights, and neither shape the rewards nor log anything.

        `draw` counts a step's calls, so that each has its own seeds. Draw 0 has those of `collect`.
        """
        sampling = Sampling(temperature=0) if greedy else self._sampling
        return self._sample_now(prompts, samples, sampling, (EXTRA, step, draw) if draw else (TRAINING, step))

    def greedy(self, step: Step) -> Rollout:
        """Decode and score one greedy episode for each of the step's prompts. Its rewards are not shaped."""
        with step.timed("generation"):
            return self._sample_now(step.examples, 1, Sampling(temperature=0), (EXTRA, step.number, 0)).fetched()

    def sample_validation(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        """Sample with the newest weights and the recipe's validation settings. The rewards are not shaped."""
        cfg = self._recipe.policy.generation
        sampling = Sampling(
            cfg.temperature if cfg.val_temperature is None else cfg.val_temperature,
            cfg.val_top_k if "val_top_k" in cfg.model_fields_set else cfg.top_k,
            cfg.val_top_p or cfg.top_p,
        )
        samples = self._recipe.loop.val_num_generations_per_prompt
        return self._sample_now(prompts, samples, sampling, (VALIDATION, step)).fetched()

    def validation_results(self, rollout: Rollout) -> tuple[Metrics, list[dict[str, Any]]]:
        """Return a validation rollout's metrics, under NeMo-RL's names, and its samples."""
        names = {"reward": "accuracy", "mean_gen_tokens_per_sample": "avg_length"}
        return {names.get(name, name): value for name, value in self._metrics(rollout).items()}, rollout.records()

    def save(self, folder: Path, hurry: bool) -> None:
        """Store the rollouts of later steps, which cannot be sampled again because no checkpoint has their weights.

        In a `hurry`, only those that are finished are stored.
        """
        self._generator.save(folder)
        if self._carry:
            self._carry.save(folder / "carried", self._settings())
        for number, pending in self._pending.items():
            if (pending.scored.done() or not hurry) and pending.can_be_stored():
                with suppress(WorkerError):  # its tokens have died with a rollout worker, so it is sampled again
                    stored.write(folder, number, pending.version, self._settings(), pending.scored.result())

    def load(self, folder: Path) -> None:
        self._generator.load(folder)
        if self._carry:
            self._carry.load(folder / "carried", self._settings())
        for number, version, rollout in stored.read(folder, self._settings(), self._secrets):
            if self._age(number, version) <= self._recipe.steps_ahead:  # the recipe may have lowered the bound since
                self._pending[number] = _Pending(version, _finished(None), _finished(rollout))

    def reached(self) -> None:
        """Note that a step has ended, whose state a checkpoint may be asked for later."""
        if self._carry:
            self._carry.reached()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._runner.close()

    def _scheduled(self, step: Step) -> Rollout:
        """Start the rollouts of this step and of the upcoming ones, unless they have started, and wait for this one."""
        restored = self._pending.get(step.number)
        if restored and restored.scored.done() and not restored.scored.result().answers(step.examples):
            logger.warning("The checkpoint's rollouts answer other prompts, so they are sampled again.")
            self._pending.clear()
        for number, prompts in enumerate([step.examples, *step.upcoming], step.number):
            if number not in self._pending:
                self._load_weights()
                self._pending[number] = self._start(prompts, number, version=step.number - 1)
        pending = self._pending.pop(step.number)
        rollout = pending.scored.result()
        if pending.prompts is None:
            rollout.batch.images = _images_of(step.examples, rollout.batch)
        rollout.batch.samples["age"] = torch.full((len(rollout.batch),), self._age(step.number, pending.version))
        return rollout

    def _carried(self, step: Step, prompts: Sequence[Prompt]) -> Rollout:
        """Score the groups that finish first in partial rollouts. Their prompts become the step's examples."""
        assert self._carry
        self._load_weights()
        taken = self._carry.take(step, prompts)
        self._sleep()
        step.examples = [prompt for prompt, _ in taken]
        with self._state((TRAINING, step.number)).applied():
            rollout = self._runner.score(step.examples, [group.drawn for _, group in taken])
        ages = torch.tensor([self._age(step.number, group.step - 1) for _, group in taken])
        rollout.batch.samples["age"] = ages[rollout.batch.samples["group"]]
        return rollout

    def _age(self, step: int, version: int) -> int:
        """Return for how many steps the policy has trained between that `version` and the start of `step`."""
        return self._recipe.policy_steps(step - 1) - self._recipe.policy_steps(version)

    def _sample_dynamically(self, step: Step, rollout: Rollout, cfg: RolloutConfig) -> Rollout:
        """Keep the groups whose rewards differ, and sample more prompts until there are enough (DAPO, Yu et al.)."""
        parts, missing = [], cfg.num_prompts_per_step
        for rounds in range(1, cfg.dynamic_sampling_max_gen_batches + 1):
            groups = shaping.mixed_groups(rollout)[:missing]
            self._shape_and_log(step, rollout)
            parts += [(rollout, groups)] if groups else []
            step.log({"dynamic_sampling_num_gen_batches": Count(1)})
            missing -= len(groups)
            if not missing or rounds == cfg.dynamic_sampling_max_gen_batches or not (prompts := step.draw()):
                break
            if self._carry:
                rollout = self._carried(step, prompts)
                continue
            rollout = self._sample_now(prompts, self._group_size, self._sampling, (EXTRA, step.number, rounds))
            rollout.batch.samples["age"] = torch.zeros(len(rollout.batch), dtype=torch.long)
        if missing:
            logger.warning(
                "Step %d trains on %d groups too few: in the others, all rewards were equal. Raise %s.%s for more.",
                *(step.number, missing, self._recipe.algorithm, "dynamic_sampling_max_gen_batches"),
            )
        kept = shaping.join(parts or [(rollout, [0])])
        if parts:
            step.log({"filtered_reward": kept.metrics()["reward"]})
        else:  # one fully masked group lets the step run as usual, with no gradient
            kept.batch.mask_out(torch.ones(len(kept.batch), dtype=torch.bool))
        return kept

    def _shape_and_log(self, step: Step, rollout: Rollout) -> None:
        if isinstance(cfg := self._recipe.loop, RolloutConfig):  # distillation has no keys for shaping
            rollout.batch.samples["rewards"] = shaping.shaped_rewards(rollout, cfg)
        step.log(self._metrics(rollout))

    def _metrics(self, rollout: Rollout) -> Metrics:
        """Return the rollout's metrics. A score that was never asked for is not counted as a failure."""
        scored = not isinstance(self.environments, NoEnvironments)
        return {name: value for name, value in rollout.metrics().items() if scored or name != "reward_failures"}

    def _why_untrained(self, step: Step, rollout: Rollout, all_tied: bool) -> str | None:
        """Return why the step trained on no token, or None if it did. Equal rewards are not such a cause.

        `all_tied` says that dynamic sampling kept no group. The algorithm's own filters show in the batch's mask.
        """
        cfg, section, logged = self._recipe.loop, self._recipe.section, values(step.metrics)
        if logged.get("mean_turns") == 0 and "reward" in logged:
            return "no episode got a reply from the model. The agent must call it at the `base_url` that it is given"
        if not isinstance(cfg, RolloutConfig):  # distillation needs no score, and has no filter
            return None
        needs_rewards = self._recipe.needs_rewards
        if needs_rewards and "reward" not in logged:
            return "no sample could be scored. Mend the reward: it must give a number, such as 0, for a wrong reply"
        scored = ~rollout.batch.samples["rewards"].isnan() | (not needs_rewards)
        if all_tied or rollout.batch.trained[scored].any():
            return None
        if cfg.overlong_filtering and shaping.truncated(rollout)[scored].all():
            return (
                f"every sample was cut off, and {section}.overlong_filtering leaves those out. "
                "Raise policy.generation.max_new_tokens and policy.max_total_sequence_length, or check the stop tokens"
            )
        if cfg.seq_logprob_error_threshold:
            return f"{section}.seq_logprob_error_threshold left out every sample. Raise it, or run `nemo-rl verify`"
        return "the algorithm masked every sample that was scored. Check its filters"

    def check_drift(self, age: int, metrics: Metrics) -> None:
        """Raise if the engine did not sample from the policy that was trained. Older samples may differ by more."""
        limit, drift = self._recipe.policy.generation.max_logprob_drift, values(metrics).get("logprob_drift", 0.0)
        if limit and drift > limit * (1 + age):
            raise RunError(
                f"the sampler's log-probs differ from the trainer's by {drift:.3g} nats a token, which is more than "
                f"policy.generation.max_logprob_drift={limit:g} allows. Run `nemo-rl verify`, give the engine the "
                "trainer's precision, or raise the limit if the difference is expected"
            )

    def _settings(self) -> dict[str, Any]:
        """Return the recipe keys that determine a rollout, given its prompts and weights."""
        wanted = {"temperature", "top_k", "top_p", "max_new_tokens", "stop_token_ids", "stop_strings", "ignore_eos"}
        loop = {"max_rollout_turns", "num_generations_per_prompt", "seed", "policy_training_start_step"}
        policy = {"generation": wanted | {"bad_words"}, "max_total_sequence_length": True}
        parts = {self._recipe.algorithm: loop, "policy": policy, "env": True}
        return self._secrets.hidden(self._recipe.model_dump(mode="json", include=parts))

    def _load_weights(self) -> None:
        """Copy the newest weights to the engine, unless it has them."""
        if self._loaded:
            return
        if not self._recipe.asynchrony.in_flight_weight_updates:
            for pending in self._pending.values():
                pending.sampled.result()
        self._generator.load_weights(self._weights)
        self._loaded = True

    def _sleep(self) -> None:
        # Sleeping also empties the prefix cache, so a resumed run, which starts with none, rounds as this one does.
        if not self._recipe.steps_ahead and self._generator.sleep():
            self._loaded = False

    def _start(self, prompts: Sequence[Prompt], step: int, version: int) -> _Pending:
        """Start a step's rollout on background threads. A synchronous run finishes it here."""
        work = prompts, self._group_size, self._sampling, (TRAINING, step)
        if not self._recipe.steps_ahead:
            return _Pending(version, _finished(None), _finished(self._sample(*work)()), prompts)
        sampled = self._threads.submit(self._sample, *work)
        scored = self._threads.submit(lambda: sampled.result()())
        return _Pending(version, sampled, scored, prompts)  # pyright: ignore[reportArgumentType]

    def _sample_now(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: tuple[int, ...]) -> Rollout:
        """Sample and score on this thread, with the newest weights."""
        self._load_weights()
        return self._sample(prompts, samples, sampling, key)()

    def _sample(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: Sampling,
        key: tuple[int, ...],
        pending: PendingRollout | None = None,
    ) -> PendingRollout:
        """Play `samples` episodes for each prompt, seeded by `key`. Calling the result waits for their scores."""
        seeds = [sample_seeds(self._recipe.loop.seed, (*key, index), samples) for index in range(len(prompts))]
        with self._state(key).applied():
            pending = self._runner.sample(prompts, seeds, sampling, pending)
        self._sleep()
        return pending

    def _state(self, key: tuple[int, ...]) -> TrainerState:
        purpose, step = key[:2]
        return self.state_after(step if purpose == VALIDATION else max(step - 1, 0))


def _images_of(prompts: Sequence[Prompt], batch: Batch) -> list[tuple[Image, ...]]:
    """Return what `batch.images` is if each sample has just the images of its prompt."""
    images = [prompts[group].images for group in batch.samples["group"].tolist()]
    return images if any(images) else []


def _finished[T](value: T) -> futures.Future[T]:
    future: futures.Future[T] = futures.Future()
    future.set_result(value)
    return future
