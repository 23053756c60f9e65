"""The training loop around an algorithm: `Steps` feeds, validates and logs each step, and `Checkpointer` saves it."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.checkpoints.changes import report_changes, settings
from nemo_rl.checkpoints.export import export_checkpoint, export_trainer, write_companions
from nemo_rl.checkpoints.format import TrainingInfo
from nemo_rl.checkpoints.store import CheckpointStore, ranking_metric
from nemo_rl.cluster.interface import Cluster
from nemo_rl.config.loading import Loaded
from nemo_rl.config.schema.recipe import Recipe
from nemo_rl.data.loading import Splits
from nemo_rl.data.sampler import BatchSampler
from nemo_rl.errors import RunError
from nemo_rl.metrics import Count, Metrics, OnStep, Step, values
from nemo_rl.models.loading import skeleton
from nemo_rl.models.source import ModelSource, source_of
from nemo_rl.preflight.recipe import total_steps
from nemo_rl.run.logs import RunLog
from nemo_rl.run.stopping import EarlyStop
from nemo_rl.run.terminal import Display, console
from nemo_rl.run.throughput import ThroughputMonitor
from nemo_rl.training.flops import WorkDone
from nemo_rl.training.interface import Trainer

logger = logging.getLogger(__name__)

MAX_UNTRAINED_STEPS = 5

type Validate = Callable[[list[Any], int], tuple[Metrics, Sequence[Mapping[str, Any]]]]
"""Takes a validation set's examples and the step's number, and returns the set's metrics and any samples to log."""


class Stateful(Protocol):
    """State besides the policy's, which has a folder of its own in each checkpoint.

    `save` must create the folder. `hurry` is true when the run is being stopped, and slow work should be left out.
    State that changes in the course of a step counts its changes in an attribute `updates`, as a trainer does, so that
    a failure later in that step does not save it as the previous step's. Or it has a method `reached`, which is called
    when a step has ended, and saves what it was then.
    """

    def save(self, folder: Path, hurry: bool) -> None: ...

    def load(self, folder: Path) -> None: ...


class Checkpointer:
    """Decides what goes into a run's checkpoints and its final model, and finds the checkpoint to resume from.

    Attributes:
        store: the checkpoint folder, or None if checkpointing is off.
        resumed: the newest checkpoint's folder and description, or None if the run starts afresh.
        first_step: the number of steps that the run had taken when that checkpoint was saved, or 0.
    """

    def __init__(self, loaded: Loaded[Any], tokenizer: PreTrainedTokenizerBase, store: CheckpointStore | None) -> None:
        self._loaded, self._recipe, self._tokenizer, self.store = loaded, loaded.recipe, tokenizer, store
        self._states: dict[str, Stateful] = {}
        self.resumed = store.newest() if store else None
        self.first_step = self.resumed[1].step if self.resumed else 0
        self._unsaved: tuple[TrainingInfo, int] | None = None

    def report_changes(self, finished: bool) -> None:
        """Compare the recipe with that of the checkpoint to resume from. `finished` says that no step is left."""
        assert self.resumed
        report_changes(*self.resumed, self._loaded, self._digests[0], finished)
        if finished:
            logger.warning("The run in %s has finished, so no step is left to take.", self.resumed[0].parent)

    @cached_property
    def _start(self) -> ModelSource:
        """The model that training started from. It is looked up once, so no save waits for the Hub."""
        return source_of(self._recipe.policy)

    @cached_property
    def _digests(self) -> tuple[str, tuple[str, str]]:
        """That model's digest, and the name and the digest of the base that this run's weights stand on."""
        adapted = self._recipe.policy.parallelism.lora_cfg.enabled
        return self._start.digest(), self._start.lasting_base(for_adapter=adapted)

    def base(self) -> tuple[ModelSource, str]:
        """Return the model that training started from, and the digest of this run's base as of the first call."""
        return self._start, self._digests[1][1]

    def keep[K: Stateful](self, name: str, state: K) -> K:
        """Save `state` in the folder `name` of every checkpoint, load it now if the run is resuming, and return it."""
        self._states[name] = state
        if self.resumed:
            state.load(self.resumed[0] / name)
        return state

    def reached(self, policy: Trainer, info: TrainingInfo) -> None:
        """Note that the weights and all other state are now those of the step that `info` describes."""
        self._unsaved = info, self._updates(policy)
        for state in self._states.values():
            getattr(state, "reached", lambda: None)()

    def _updates(self, policy: Trainer) -> int:
        return policy.updates + sum(getattr(state, "updates", 0) for state in self._states.values())

    def save_after_failure(self, policy: Trainer, log: RunLog) -> None:
        """Save the step that was last reached, if nothing has changed since. A failure here is only a warning."""
        if not self.store or self.store.unwritable or not self._unsaved:
            return
        info, updates = self._unsaved
        if info.unlogged:
            with suppress(RunError):  # the logs may be what has failed
                log.metrics(info.step, info.metrics, final=False)
        if info.untrained_steps == info.step or (self.resumed and info is self.resumed[1]):
            return
        if updates != self._updates(policy):
            return logger.warning("Step %d cannot be saved, as the next has begun to change the weights.", info.step)
        try:
            with suppress(RunError):
                log.sync()
            self.save(policy, info, hurry=True)
            self.store.wait()
        except Exception as error:  # the run's own error is the one to raise
            logger.warning("Step %d could not be saved after the failure: %s", info.step, str(error).partition("\n")[0])

    def save(self, policy: Trainer, info: TrainingInfo, hurry: bool) -> None:
        """Start to write a checkpoint of the step in `info`, with the recipe and the base model's digest added."""
        recipe, step, logged, self._unsaved = self._recipe, info.step, info.metrics, None
        name = recipe.checkpointing.metric_name
        if name and ranking_metric(name, logged) is None:
            logger.warning(
                "Step %d has no value for checkpointing.metric_name=%s, so its checkpoint ranks last. It has %s",
                *(step, name, ", ".join(key for key in logged if not key.startswith("timing"))),
            )

        def write_extras(folder: Path) -> None:
            (folder / "config.yaml").write_text(self._loaded.to_yaml(), encoding="utf-8")
            write_companions(
                folder / "policy" / "tokenizer",
                self._tokenizer,
                self._start.companions,
                recipe.policy.tokenizer.chat_template_kwargs,
            )
            for kind, state in self._states.items():
                state.save(folder / kind, hurry)

        finite = {key: value for key, value in logged.items() if math.isfinite(value) or info.unlogged}
        digest, base = self._digests
        other = [*base] if base != (recipe.policy.model_name, digest) else None
        info = replace(info, recipe=settings(self._loaded), model_digest=digest, base=other, metrics=finite)
        assert self.store
        self.store.save(info, policy, write_extras)

    def export(self, policy: Trainer, config: PreTrainedConfig, folder: Path) -> None:
        """Write the final model as a Hugging Face folder."""
        export_trainer(policy, self._recipe, config, self._tokenizer, *self.base(), folder)
        console.print(f"Saved the model to {folder}", style="bold green")


@dataclass(frozen=True)
class Steps:
    """The steps of a run, for an algorithm's `for step in steps`.

    When the body of that loop ends, the step is checked, logged, validated and saved, as the recipe asks. After the
    last step the final model is written. A resumed run starts at the step after its checkpoint.

    Attributes:
        validate: scores a validation set. Only algorithms that learn from rewards get one without `with_validation`.
        val_limit: the most examples to take from each validation set, or None for all.
        val_prefix: starts the names of the unnamed set's metrics. A named set's start with `validation-<name>`.
        on_step: is called when a step has been validated and logged, before it is saved.
    """

    recipe: Recipe
    model_config: PreTrainedConfig
    data: Splits
    sampler: BatchSampler
    cluster: Cluster
    policy: Trainer
    log: RunLog
    checkpointer: Checkpointer
    stop: EarlyStop
    validate: Validate = lambda examples, step: ({}, [])
    val_limit: int | None = None
    val_prefix: str = "validation"
    on_step: OnStep | None = None

    def with_validation(self, validate: Validate, limit: int | None, prefix: str = "validation") -> Self:
        """Return the same steps, validated by `validate` on at most `limit` examples of each set."""
        return replace(self, validate=validate, val_limit=limit, val_prefix=prefix)

    def __iter__(self) -> Iterator[Step]:
        loop, total = self.recipe.loop, total_steps(self.recipe, self.sampler.total_batches)
        sets = {name: data.usable(self.val_limit) for name, data in self.data.validation.items()}
        if not sets and (loop.val_at_start or loop.val_at_end):
            logger.warning("There is no validation data; set data.validation or data.train.split_validation_size.")
        if total != loop.max_num_steps >= 0 and "max_num_steps" in loop.model_fields_set:
            key = f"{self.recipe.section}.max_num_epochs={loop.max_num_epochs}"
            logger.warning("%s ends the run after %d steps, before max_num_steps; -1 lifts that limit.", key, total)

        number, store = self.checkpointer.first_step, self.checkpointer.store
        with Display(number, total) as display:
            if loop.val_at_start and sets and not number:
                logger.info("Validating on %d examples before the first step", sum(map(len, sets.values())))
                self.log.metrics(0, self._validate(sets, 0, display))
                display.restart_clock()
            if store and self.recipe.checkpointing.save_consolidated:
                # Made on this thread: while it is made, every new parameter in the process lands on the meta device.
                model = skeleton(self.model_config, scalar_head=self.recipe.scalar_head)
                precision = self.recipe.checkpointing.export_precision
                store.consolidate_with(partial(export_checkpoint, precision=precision, model=model))
            self.checkpointer.base()  # now, since its files may be replaced while the run trains
            monitor = ThroughputMonitor(self.recipe, self.cluster, self.log.folder)
            with self.stop.training():
                yield from self._train(number, sets, display, monitor)

    def _train(
        self, number: int, sets: dict[str, list[Any]], display: Display, monitor: ThroughputMonitor
    ) -> Iterator[Step]:
        """Yield the steps after step `number`, until the data or the step limit ends them or the run has to stop."""
        loop, store = self.recipe.loop, self.checkpointer.store

        def next_examples(sampler: BatchSampler = self.sampler, ahead: int = 0) -> list[Any] | None:
            return None if 0 <= loop.max_num_steps <= number + ahead else sampler.next_batch()

        def peek() -> Iterator[Any]:
            sampler = self.sampler.lookahead()
            batches = (next_examples(sampler, ahead) or () for ahead in itertools.count())
            return itertools.chain.from_iterable(itertools.takewhile(bool, batches))

        examples, stop_reason = next_examples(), None
        info = self.checkpointer.resumed[1] if self.checkpointer.resumed else None
        if info and info.unlogged:
            self.checkpointer.reached(self.policy, info)
            stop_reason = self._conclude(info, sets, display, last=not examples, must_save=True)
        while examples and not stop_reason:
            number += 1
            step = Step(number, examples, draw=self.sampler.next_batch, peek=peek, put_back=self.sampler.put_back)
            step.log({f"rows_{name}": Count(count) for name, count in self.sampler.take_counts().items()})
            lookahead, ahead = self.sampler.lookahead(), self.recipe.steps_ahead_at(number)
            step.upcoming = [rows for n in range(ahead) if (rows := next_examples(lookahead, n))]
            self.policy.work = WorkDone()
            with monitor.profiling(number), step.timed("total_step_time"):
                yield step
                step.check(step.metrics)
            logged = {f"train/{name}": value for name, value in values(step.metrics).items()}
            logged |= {f"timing/train/{phase}": seconds for phase, seconds in step.seconds.items()}
            logged |= monitor.throughput(self.policy.work, step.seconds)
            cause = _why_untrained(step)
            untrained = 1 + (info.untrained_steps if info else 0) if cause else 0
            position, run_id = self.sampler.state_dict(), self.log.run_id
            info = TrainingInfo(number, self.recipe.algorithm, {}, "", position, logged, run_id, untrained, True)
            self.checkpointer.reached(self.policy, info)
            if step.samples:
                self.log.samples(f"train_data_step{number}", step.samples)
            display.step(number, logged)
            examples = None if step.last else next_examples()
            stop_reason = self._conclude(info, sets, display, last=not examples, must_save=step.must_save, cause=cause)

        if store:
            store.finish()
        if examples:
            console.print(f"Stopped after step {number} ({stop_reason}). Run the same command to go on.", style="bold")
        else:
            self.checkpointer.export(self.policy, self.model_config, self.log.folder / "model")

    def _conclude(
        self,
        info: TrainingInfo,
        sets: dict[str, list[Any]],
        display: Display,
        *,
        last: bool,
        must_save: bool = False,
        cause: str | None = None,
    ) -> str | None:
        """Validate, log and save a step whose training is done, and return the reason to stop after it, if any.

        `cause` is why the step trained on no token.
        """
        loop, store, number, logged = self.recipe.loop, self.checkpointer.store, info.step, info.metrics
        if (loop.val_period > 0 and number % loop.val_period == 0) or (loop.val_at_end and last):
            logged = logged | self._validate(sets, number, display)
        self.log.metrics(number, logged)
        self.checkpointer.reached(
            self.policy, info := replace(info, metrics=logged, run_id=self.log.run_id, unlogged=False)
        )
        if self.on_step:
            self.on_step(number, dict(logged))

        never_trained = info.untrained_steps == number
        if cause and (info.untrained_steps >= MAX_UNTRAINED_STEPS or (last and never_trained)):
            raise RunError(f"no token has been trained on in the last {info.untrained_steps} step(s), because {cause}")
        if cause:
            logger.warning("Step %d trained on no token, because %s.", number, cause)
        if not store:
            return None
        store.poll()
        reason = self.stop.reason(store.slowest_save)
        if must_save or reason or last or (number % self.recipe.checkpointing.save_period == 0 and not never_trained):
            self.log.sync()
            self.checkpointer.save(self.policy, info, hurry=bool(reason))
        return reason

    def _validate(self, sets: dict[str, list[Any]], number: int, display: Display) -> dict[str, float]:
        """Score each validation set, show and store its samples, and return the metrics of all of them."""
        logged, records = {}, []
        for name, examples in sets.items():
            metrics, samples = self.validate(examples, number)
            prefix = self.val_prefix if name == "default" else f"validation-{name}"
            logged |= {f"{prefix}/{metric}": value for metric, value in values(metrics).items()}
            records += [{"set": name, **sample} for sample in samples]
            count = self.recipe.logger.num_val_samples_to_print
            shown = samples[:: max(1, len(samples) // max(1, count))][:count]
            display.validation(f"{prefix} at step {number}", values(metrics), shown)
        if records:
            self.log.samples(f"val_data_step{number}", records)
        return logged


def _why_untrained(step: Step) -> str | None:
    """Return why a finished step has taught the model nothing, with the fix, or None if it trained on some token."""
    logged = values(step.metrics)
    if logged.get("skipped_updates") and "grad_norm" not in logged:
        return "the gradient was not finite. Check the rewards' scale, or lower policy.optimizer.kwargs.lr"
    return step.why_untrained()
