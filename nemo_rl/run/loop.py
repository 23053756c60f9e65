"""A run: everything around an algorithm's own few lines."""

import copy
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.cluster.interface import Cluster, WorkerError
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import Recipe, RolloutRecipe
from nemo_rl.data.sampler import Sampler
from nemo_rl.environments.registry import Environments
from nemo_rl.generation.interface import Generator
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import Count, Mean, Metrics, merge, values
from nemo_rl.models.loading import model_folder, skeleton
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.checkpoints.changes import model_digest, report_changes, settings
from nemo_rl.run.checkpoints.export import export_checkpoint, export_trainer, write_companions
from nemo_rl.run.checkpoints.format import TrainingInfo
from nemo_rl.run.checkpoints.store import CheckpointStore, ranking_metric
from nemo_rl.run.logs import RunLog
from nemo_rl.run.measures import Measures
from nemo_rl.run.preflight import colocation, preflight, total_steps
from nemo_rl.run.stopping import EarlyStop, NothingToSave
from nemo_rl.run.terminal import Display, console
from nemo_rl.training.interface import Trainer
from nemo_rl.training.layout import Layout
from nemo_rl.training.trainer import build_trainer, training_extra
from nemo_rl.training.work import Work

logger = logging.getLogger(__name__)


@dataclass
class Step:
    """One step's examples, and what the algorithm notes about it. Steps count from 1."""

    number: int
    examples: list[Any]
    upcoming: list[list[Any]] = field(default_factory=list)
    """The examples of the next `recipe.steps_ahead` steps, as far as the run goes."""
    draw: Callable[[], list[Any] | None] = lambda: None
    """Takes another batch of examples, if the data has any left."""
    metrics: Metrics = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    samples: Iterable[Mapping[str, Any]] = ()

    def log(self, metrics: Mapping[str, Mean | Count]) -> None:
        self.metrics = merge([self.metrics, metrics])

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Validation:
    """How an algorithm validates.

    Attributes:
        score: from a set's examples and the step's number to its metrics and any samples.
        limit: the most examples taken from each set.
        default_prefix: what the metrics of the unnamed set start with. A named set's start with `validation-<name>`.
    """

    score: Callable[[list[Any], int], tuple[Metrics, Sequence[Mapping[str, Any]]]]
    limit: int | None
    default_prefix: str = "validation"


class Kept(Protocol):
    """State of an algorithm's own, which checkpoints hold in a folder. In a `hurry` the run is being stopped."""

    def save(self, folder: Path, hurry: bool) -> None: ...

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class _KeptTrainer:
    trainer: Trainer
    steps: int

    def save(self, folder: Path, hurry: bool) -> None:
        folder.mkdir()
        self.trainer.save(folder)()

    def load(self, folder: Path) -> None:
        self.trainer.load(folder, self.steps)


class Run[R: Recipe](ExitStack):
    """A context manager. Mistakes in the recipe show on construction; workers and weights come when first used."""

    def __init__(self, loaded: Loaded[R], stop: EarlyStop | None = None) -> None:
        super().__init__()
        self.recipe = loaded.recipe
        found = preflight(self.recipe)
        if problems := found.problems + found.unreachable:
            raise ConfigError(problems)
        assert found.tokenizer is not None and found.config and found.data and found.sampler
        self.tokenizer, self.data, self._sampler = found.tokenizer, found.data, found.sampler
        self._loaded, self._config = loaded, found.config
        self._stop = stop or EarlyStop(self.recipe.checkpointing.time_limit)
        self._kept: dict[str, Kept] = {}

    @cached_property
    def _base(self) -> Path:
        """Looked up once, so that no save waits for the Hub."""
        return model_folder(self.recipe.policy.model_name)

    @cached_property
    def _base_digest(self) -> str:
        return model_digest(self._base)

    @cached_property
    def _store(self) -> CheckpointStore | None:
        config = self.recipe.checkpointing
        return self.enter_context(closing(CheckpointStore(config))) if config.enabled else None

    @cached_property
    def _resumed(self) -> tuple[Path, TrainingInfo] | None:
        if found := self._store and self._store.newest():
            report_changes(*found, self.recipe, self._base_digest)
            self._sampler.load_state_dict(found[1].data)
        return found

    @cached_property
    def log(self) -> RunLog:
        resumed = (self._resumed[1].run_id, self._resumed[1].step) if self._resumed else (None, 0)
        log = RunLog(self.recipe.logger, self._loaded.to_yaml(), *resumed, self._store.root if self._store else None)
        return self.enter_context(closing(log))

    @cached_property
    def cluster(self) -> Cluster:
        recipe = self.recipe
        return self.enter_context(start_cluster(recipe.cluster, colocation(recipe), training_extra(recipe.policy)))

    @cached_property
    def policy(self) -> Trainer:
        recipe, folder, workers = self.recipe, self.log.folder, self.cluster.training
        layout = Layout.of(recipe.policy, workers.size)
        logger.info(
            "Training %s on %s (%s); logs are in %s", recipe.policy.model_name, workers.device_type, layout, folder
        )
        trainer = build_trainer(recipe.policy, workers, seed=recipe.loop.seed, scalar_head=recipe.scalar_head)
        if self._resumed:
            logger.info("Resuming from %s", self._resumed[0])
            trainer.load(self._resumed[0] / "policy", self._resumed[1].step)
        if self._store:
            self.callback(self._store.close)  # again, so that a save under way ends before its workers do
        return trainer

    @cached_property
    def generator(self) -> Generator:
        recipe, cluster = self.recipe, self.cluster
        assert isinstance(recipe, RolloutRecipe)
        generator = build_generator(
            recipe.policy,
            cluster.generation,
            self.tokenizer,
            recipe.cluster,
            beside=self.policy.weights() if cluster.generation is cluster.training else None,
            asynchrony=recipe.asynchrony,
            interruptible=recipe.loop.max_rollout_turns > 1,
        )
        return self.enter_context(closing(generator))

    def rollouts(self, environments: Environments) -> Rollouts:
        assert isinstance(self.recipe, RolloutRecipe)
        rollouts = Rollouts(self.recipe, self.generator, environments, self.tokenizer)
        return self.keep("rollouts", self.enter_context(closing(rollouts)))

    def trainer(self, name: str, config: PolicyConfig, **settings: Any) -> Trainer:
        """Another model that trains once in each step on the policy's workers, and is saved and resumed with it."""
        trainer = self.policy.guest(config, seed=self.recipe.loop.seed, **settings)
        self.keep(name, _KeptTrainer(trainer, self._resumed[1].step if self._resumed else 0))
        return trainer

    def keep[K: Kept](self, name: str, state: K) -> K:
        """Resume `state`, and save it with each checkpoint."""
        self._kept[name] = state
        if self._resumed:
            state.load(self._resumed[0] / name)
        return state

    def steps(self, validation: Validation) -> Iterator[Step]:
        """Yield each step; then validate, log and save it. After the last, save the model."""
        loop, store = self.recipe.loop, self._store
        total = total_steps(self.recipe, self._sampler.total_batches)
        number = self._resumed[1].step if self._resumed else 0
        sets = {name: data.usable(validation.limit) for name, data in self.data.validation.items()}
        if not sets and (loop.val_at_start or loop.val_at_end):
            logger.warning("There is no validation data; set data.validation or data.train.split_validation_size.")

        if total != loop.max_num_steps >= 0 and "max_num_steps" in loop.model_fields_set:
            key = f"{self.recipe.section}.max_num_epochs={loop.max_num_epochs}"
            logger.warning("%s ends the run after %d steps, before max_num_steps; -1 lifts that limit.", key, total)

        def next_examples(sampler: Sampler = self._sampler, ahead: int = 0) -> list[Any] | None:
            return None if 0 <= loop.max_num_steps <= number + ahead else sampler.next_batch()

        display = self.enter_context(Display(number, total))
        if loop.val_at_start and sets and not number:
            self.log.metrics(0, self._validate(validation, sets, 0, display))
            display.restart_clock()
        if store and self.recipe.checkpointing.save_consolidated:
            # Made on this thread: while it is made, every new parameter in the process lands on the meta device.
            model = skeleton(self._config, scalar_head=self.recipe.scalar_head)
            store.consolidate_with(partial(export_checkpoint, model=model))
        measures = Measures(self.recipe, self.cluster, self.log.folder)
        self.enter_context(self._stop.training())
        examples, reason = next_examples(), None
        while examples and not reason:
            step = Step(number := number + 1, examples, draw=self._sampler.next_batch)
            step.log({f"rows_{name}": Count(count) for name, count in self._sampler.take_counts().items()})
            scout = copy.copy(self._sampler)
            scout.take_counts()  # from here on it has counts of its own
            step.upcoming = [own for ahead in range(self.recipe.steps_ahead) if (own := next_examples(scout, ahead))]
            self.policy.work = Work()
            with measures.profiling(number), step.timed("total_step_time"):
                yield step
            logged = {f"train/{name}": value for name, value in values(step.metrics).items()}
            logged |= {f"timing/train/{phase}": seconds for phase, seconds in step.seconds.items()}
            logged |= measures.throughput(self.policy.work, step.seconds)
            display.step(number, logged)
            if step.samples:
                self.log.samples(f"train_data_step{number}", step.samples)
            position, examples = self._sampler.state_dict(), next_examples()
            if (loop.val_period > 0 and number % loop.val_period == 0) or (loop.val_at_end and not examples):
                logged |= self._validate(validation, sets, number, display)
            self.log.metrics(number, logged)
            if store:
                store.poll()
                reason = self._stop.reason(store.slowest_save)
                if reason or not examples or number % self.recipe.checkpointing.save_period == 0:
                    self._save(store, number, position, logged, hurry=bool(reason))

        if store:
            store.finish()
        if examples:
            console.print(f"Stopped after step {number} ({reason}). Run the same command to go on.", style="bold")
            return
        export_trainer(self.policy, self.tokenizer, self._base, self.log.folder / "model")
        console.print(f"Saved the model to {self.log.folder / 'model'}", style="bold green")

    def _save(
        self, store: CheckpointStore, number: int, position: dict[str, int], logged: dict[str, float], hurry: bool
    ) -> None:
        recipe, name = self.recipe, self.recipe.checkpointing.metric_name
        if name and ranking_metric(name, logged) is None:
            logger.warning(
                "Step %d has no value for checkpointing.metric_name=%s, so its checkpoint ranks last. It has %s",
                *(number, name, ", ".join(key for key in logged if not key.startswith("timing"))),
            )

        def write_extras(folder: Path) -> None:
            (folder / "config.yaml").write_text(self._loaded.to_yaml(), encoding="utf-8")
            write_companions(folder / "policy" / "tokenizer", self.tokenizer, self._base)
            for kind, state in self._kept.items():
                state.save(folder / kind, hurry)

        self.log.sync()
        finite = {key: value for key, value in logged.items() if math.isfinite(value)}
        info = TrainingInfo(
            number, recipe.algorithm, settings(recipe), self._base_digest, position, finite, self.log.run_id
        )
        store.save(info, self.policy, write_extras)

    def _validate(
        self, validation: Validation, sets: dict[str, list[Any]], number: int, display: Display
    ) -> dict[str, float]:
        logged, kept = {}, []
        for name, examples in sets.items():
            metrics, samples = validation.score(examples, number)
            prefix = validation.default_prefix if name == "default" else f"validation-{name}"
            logged |= {f"{prefix}/{metric}": value for metric, value in values(metrics).items()}
            kept += [{"set": name, **sample} for sample in samples]
            shown = self.recipe.logger.num_val_samples_to_print
            spread = samples[:: max(1, len(samples) // max(1, shown))][:shown]
            display.validation(f"{prefix} at step {number}", values(metrics), spread)
        if kept:
            self.log.samples(f"val_data_step{number}", kept)
        return logged


def launch[R: Recipe](loaded: Loaded[R], algorithm: Callable[[Run[R]], None]) -> None:
    """Run an algorithm, and again from its last checkpoint each time that a worker fails, as far as allowed."""
    config = loaded.recipe.checkpointing
    allowed = config.max_restarts if config.enabled else 0
    stop = EarlyStop(config.time_limit)
    with stop.listening() if config.enabled else nullcontext():
        for restart in itertools.count(1):
            try:
                with Run(loaded, stop) as run:
                    return algorithm(run)
            except NothingToSave:
                return console.print(f"Stopped before training ({stop.signal}), with nothing to save.", style="bold")
            except WorkerError as error:
                if restart > allowed or stop.signal:  # the signal may be what ended the worker
                    raise
                logger.warning("%s\nRestarting from the last checkpoint (%d of %d).", error, restart, allowed)
