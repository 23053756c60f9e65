"""Metrics, kept as sums and counts so that they reduce exactly however the work was split, and `Step`."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Mean:
    """A mean that has not been divided yet."""

    total: float
    count: float = 1.0

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.count + other.count)


@dataclass(frozen=True)
class Count:
    """A number of events, which adds up rather than averaging."""

    total: float

    def __add__(self, other: "Count") -> "Count":
        return Count(self.total + other.total)


type Metrics = dict[str, Mean | Count]
type OnStep = Callable[[int, dict[str, float]], object]
"""A user's function, which is given each step's number and its metrics as they are logged."""


def merge(parts: Iterable[Mapping[str, Mean | Count]]) -> Metrics:
    """Combine the metrics of disjoint pieces of work."""
    merged: Metrics = {}
    for part in parts:
        for name, metric in part.items():
            merged[name] = merged[name] + metric if name in merged else metric  # pyright: ignore[reportOperatorIssue]
    return merged


def values(metrics: Mapping[str, Mean | Count]) -> dict[str, float]:
    """Return each metric as a number. A mean over nothing has no value, and is left out."""
    return {
        name: metric.total if isinstance(metric, Count) else metric.total / metric.count
        for name, metric in metrics.items()
        if isinstance(metric, Count) or metric.count
    }


@dataclass
class Step:
    """One training step: its examples, and the metrics, timings and samples that are logged when it ends.

    Attributes:
        number: counts from 1.
        examples: the step's prompts, conversations or pairs.
        upcoming: the examples of the later steps whose rollouts this one starts, in an asynchronous run.
        draw: takes a further batch of examples from the data, or returns None if there are none left.
        peek: yields the examples that come next, up to the end of the run, without taking them.
        put_back: has the data give out some prompts in place of as many of those.
        seconds: the time spent in each phase.
        samples: the records for `train_data_step<N>.jsonl`.
        check: is called with `metrics` when the step ends, and may raise to end the run before the step is saved.
        why_untrained: is called when the step ends, and returns the cause and its fix if no token was trained on.
        must_save: asks for a checkpoint of this step.
        last: ends the run after this step.
    """

    number: int
    examples: list[Any]
    upcoming: list[list[Any]] = field(default_factory=list)
    draw: Callable[[], list[Any] | None] = lambda: None
    metrics: Metrics = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    samples: Iterable[Mapping[str, Any]] = ()
    check: Callable[[Metrics], None] = lambda metrics: None
    why_untrained: Callable[[], str | None] = lambda: None
    must_save: bool = False
    last: bool = False
    peek: Callable[[], Iterable[Any]] = tuple
    put_back: Callable[[list[Any]], None] = lambda prompts: None

    def log(self, metrics: Mapping[str, Mean | Count]) -> None:
        """Add metrics, which are logged as `train/<name>`. A name that is logged twice is merged."""
        self.metrics = merge([self.metrics, metrics])

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to `timing/train/<phase>`."""
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start
