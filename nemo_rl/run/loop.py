"""A run: everything around an algorithm's own few lines."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nemo_rl.cluster.interface import Cluster
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.recipe import Recipe
from nemo_rl.metrics import Count, Mean, Metrics, merge, values
from nemo_rl.run.export import save_model
from nemo_rl.run.logs import RunLog
from nemo_rl.run.preflight import colocation, preflight
from nemo_rl.run.terminal import Display, console
from nemo_rl.training.interface import Trainer
from nemo_rl.training.layout import Layout
from nemo_rl.training.trainer import build_trainer

logger = logging.getLogger(__name__)


@dataclass
class Step:
    """One step's examples, and what the algorithm notes about it. Steps count from 1."""

    number: int
    examples: list[Any]
    metrics: Metrics = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()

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


class Run[R: Recipe](ExitStack):
    """A context manager. Mistakes in the recipe show on construction; workers and weights come when first used."""

    def __init__(self, loaded: Loaded[R]) -> None:
        super().__init__()
        self.recipe = loaded.recipe
        found = preflight(self.recipe)
        if problems := found.problems + found.unreachable:
            raise ConfigError(problems)
        assert found.tokenizer is not None and found.data and found.sampler
        self.tokenizer, self.data, self._sampler = found.tokenizer, found.data, found.sampler
        self._loaded = loaded

    @cached_property
    def log(self) -> RunLog:
        return self.enter_context(closing(RunLog(self.recipe.logger, self._loaded.to_yaml())))

    @cached_property
    def cluster(self) -> Cluster:
        return self.enter_context(start_cluster(self.recipe.cluster, colocation(self.recipe)))

    @cached_property
    def policy(self) -> Trainer:
        recipe, workers = self.recipe, self.cluster.training
        layout = Layout.of(recipe.policy, workers.size)
        logger.info(
            "Training %s on %s (%s); logs are in %s",
            recipe.policy.model_name,
            workers.device_type,
            layout,
            self.log.folder,
        )
        return build_trainer(recipe.policy, workers, seed=recipe.loop.seed, scalar_head=recipe.scalar_head)

    def steps(self, validation: Validation) -> Iterator[Step]:
        """Yield each step; then validate and log it. After the last, save the model."""
        loop = self.recipe.loop
        total = total_steps(self.recipe, self._sampler.total_batches)
        sets = {name: data.usable(validation.limit) for name, data in self.data.validation.items()}
        if not sets and (loop.val_at_start or loop.val_at_end):
            logger.warning("There is no validation data; set data.validation or data.train.split_validation_size.")

        with Display(0, total) as display:
            if loop.val_at_start and sets:
                self.log.metrics(0, self._validate(validation, sets, 0, display))
                display.restart_clock()
            number, examples = 0, self._sampler.next_batch() if total != 0 else None
            while examples:
                step = Step(number := number + 1, examples)
                step.log({f"rows_{name}": Count(count) for name, count in self._sampler.take_counts().items()})
                with step.timed("total_step_time"):
                    yield step
                logged = {f"train/{name}": value for name, value in values(step.metrics).items()}
                logged |= {f"timing/train/{phase}": seconds for phase, seconds in step.seconds.items()}
                display.step(number, logged)
                if step.samples:
                    self.log.samples(f"train_data_step{number}", step.samples)
                examples = self._sampler.next_batch() if number != total else None
                if (loop.val_period > 0 and number % loop.val_period == 0) or (loop.val_at_end and not examples):
                    logged |= self._validate(validation, sets, number, display)
                self.log.metrics(number, logged)

        save_model(self.policy, self.tokenizer, self.recipe.policy.model_name, self.log.folder / "model")
        console.print(f"Saved the model to {self.log.folder / 'model'}", style="bold green")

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


def total_steps(recipe: Recipe, batches: int | None) -> int | None:
    """At most how many steps a run takes, given how many batches its epochs hold."""
    limits = (recipe.loop.max_num_steps, batches)
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)
