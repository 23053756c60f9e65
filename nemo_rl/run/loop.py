"""The training loop around an algorithm: `Steps` feeds, validates and logs each step, and `Checkpointer` saves it."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.checkpoints.changes import model_digest, report_changes, settings
from nemo_rl.checkpoints.export import export_checkpoint, export_trainer, write_companions
from nemo_rl.checkpoints.format import TrainingInfo
from nemo_rl.checkpoints.store import CheckpointStore, ranking_metric
from nemo_rl.cluster.interface import Cluster
from nemo_rl.config.loading import Loaded
from nemo_rl.config.schema.recipe import Recipe
from nemo_rl.data.loading import Splits
from nemo_rl.data.sampler import BatchSampler
from nemo_rl.metrics import Count, Metrics, Step, values
from nemo_rl.models.loading import model_folder, skeleton
from nemo_rl.preflight.recipe import total_steps
from nemo_rl.run.logs import RunLog
from nemo_rl.run.stopping import EarlyStop
from nemo_rl.run.terminal import Display, console
from nemo_rl.run.throughput import ThroughputMonitor
from nemo_rl.training.flops import WorkDone
from nemo_rl.training.interface import Trainer

logger = logging.getLogger(__name__)

type Validate = Callable[[list[Any], int], tuple[Metrics, Sequence[Mapping[str, Any]]]]
"""Takes a validation set's examples and the step's number, and returns the set's metrics and any samples to log."""


class Stateful(Protocol):
    """State besides the policy's, which has a folder of its own in each checkpoint.

    `save` must create the folder. `hurry` is true when the run is being stopped, and slow work should be left out.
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
        if self.resumed:
            report_changes(*self.resumed, self._recipe, self._base_digest)

    @cached_property
    def _base(self) -> Path:
        """The folder of the model that training started from. It is looked up once, so no save waits for the Hub."""
        return model_folder(self._recipe.policy.model_name)

    @cached_property
    def _base_digest(self) -> str:
        return model_digest(self._base)

    def keep[K: Stateful](self, name: str, state: K) -> K:
        """Save `state` in the folder `name` of every checkpoint, load it now if the run is resuming, and return it."""
        self._states[name] = state
        if self.resumed:
            state.load(self.resumed[0] / name)
        return state

    def save(
        self, policy: Trainer, step: int, position: dict[str, int], logged: dict[str, float], run_id: str, hurry: bool
    ) -> None:
        """Start to write a checkpoint. `position` is the data sampler's state, and `logged` has the step's metrics."""
        recipe, name = self._recipe, self._recipe.checkpointing.metric_name
        if name and ranking_metric(name, logged) is None:
            logger.warning(
                "Step %d has no value for checkpointing.metric_name=%s, so its checkpoint ranks last. It has %s",
                *(step, name, ", ".join(key for key in logged if not key.startswith("timing"))),
            )

        def write_extras(folder: Path) -> None:
            (folder / "config.yaml").write_text(self._loaded.to_yaml(), encoding="utf-8")
            write_companions(folder / "policy" / "tokenizer", self._tokenizer, self._base)
            for kind, state in self._states.items():
                state.save(folder / kind, hurry)

        finite = {key: value for key, value in logged.items() if math.isfinite(value)}
        info = TrainingInfo(step, recipe.algorithm, settings(recipe), self._base_digest, position, finite, run_id)
        assert self.store
        self.store.save(info, policy, write_extras)

    def export(self, policy: Trainer, folder: Path) -> None:
        """Write the final model as a Hugging Face folder."""
        export_trainer(policy, self._tokenizer, self._base, folder)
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
                self.log.metrics(0, self._validate(sets, 0, display))
                display.restart_clock()
            if store and self.recipe.checkpointing.save_consolidated:
                # Made on this thread: while it is made, every new parameter in the process lands on the meta device.
                model = skeleton(self.model_config, scalar_head=self.recipe.scalar_head)
                store.consolidate_with(partial(export_checkpoint, model=model))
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

        examples, stop_reason = next_examples(), None
        while examples and not stop_reason:
            step = Step(number := number + 1, examples, draw=self.sampler.next_batch)
            step.log({f"rows_{name}": Count(count) for name, count in self.sampler.take_counts().items()})
            lookahead = copy.copy(self.sampler)
            lookahead.take_counts()  # gives the copy counters of its own, so that no row is counted twice
            step.upcoming = [rows for n in range(self.recipe.steps_ahead) if (rows := next_examples(lookahead, n))]
            self.policy.work = WorkDone()
            with monitor.profiling(number), step.timed("total_step_time"):
                yield step
                step.check(step.metrics)
            logged = {f"train/{name}": value for name, value in values(step.metrics).items()}
            logged |= {f"timing/train/{phase}": seconds for phase, seconds in step.seconds.items()}
            logged |= monitor.throughput(self.policy.work, step.seconds)
            display.step(number, logged)
            if step.samples:
                self.log.samples(f"train_data_step{number}", step.samples)
            position, examples = self.sampler.state_dict(), next_examples()
            if (loop.val_period > 0 and number % loop.val_period == 0) or (loop.val_at_end and not examples):
                logged |= self._validate(sets, number, display)
            self.log.metrics(number, logged)
            if store:
                store.poll()
                stop_reason = self.stop.reason(store.slowest_save)
                if stop_reason or not examples or number % self.recipe.checkpointing.save_period == 0:
                    self.log.sync()
                    self.checkpointer.save(self.policy, number, position, logged, self.log.run_id, bool(stop_reason))

        if store:
            store.finish()
        if examples:
            console.print(f"Stopped after step {number} ({stop_reason}). Run the same command to go on.", style="bold")
        else:
            self.checkpointer.export(self.policy, self.log.folder / "model")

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
