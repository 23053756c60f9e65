"""Reads the `.expect.yml` file beside each recipe, and checks a run's metrics against it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from nemo_rl.config import files
from nemo_rl.config.schema.base import Section
from nemo_rl.errors import UserError
from nemo_rl.reporting.folder import RunFolder

SUFFIX = ".expect.yml"

type Series = dict[int, float]
"""A metric's value at each step that logged it."""
type Statistic = Literal["first", "last", "min", "max", "mean", "gain"]

_STATISTICS: dict[Statistic, Callable[[list[float]], float]] = {
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "min": min,
    "max": max,
    "mean": fmean,
    "gain": lambda values: values[-1] - values[0] if len(values) > 1 else math.nan,
}


class Expectation(Section):
    """One named run in an `.expect.yml` file. `docs/recipes.md` describes the keys."""

    suites: list[Literal["cpu", "nightly", "release"]]
    rehearse: bool = False
    steps: PositiveInt
    overrides: list[str] = Field(default_factory=list)
    expect: dict[str, dict[Statistic, tuple[float | None, float | None]] | None] = Field(min_length=1)
    compare: dict[str, PositiveFloat | None] = Field(default_factory=dict)
    same_as: str | None = None


@dataclass(frozen=True)
class SuiteCase:
    """One named run of one recipe."""

    recipe: Path
    run: str
    expectation: Expectation

    @property
    def name(self) -> str:
        return f"{self.recipe.stem}.{self.run}"

    @property
    def twin(self) -> str | None:
        """The name of the case that must give the same numbers, if `same_as` is set."""
        return self.expectation.same_as and f"{self.expectation.same_as}.{self.run}"

    @property
    def compared(self) -> dict[str, float]:
        """The metrics to compare with the baseline and the twin, each with its relative tolerance."""
        return {metric: limit for metric, limit in self.expectation.compare.items() if limit}


@dataclass(frozen=True)
class Check:
    """The result of one check. `found` is the observed value, and `passed` is None if the check was skipped."""

    title: str
    passed: bool | None
    found: str


def cases(root: Path, suite: str) -> list[SuiteCase]:
    """List a suite's cases under `root`. Every recipe under `root/recipes` must have expectations; others may."""
    recipes = {file.with_name(file.name.removesuffix(SUFFIX) + ".yaml") for file in root.rglob(f"*{SUFFIX}")}
    found = []
    for recipe in sorted(recipes | set(root.glob("recipes/**/*.yaml"))):
        if not (file := recipe.with_name(recipe.stem + SUFFIX)).is_file():
            raise UserError(f"{recipe} has no expectations; write them in {file}")
        try:
            runs = TypeAdapter(dict[str, Expectation | None]).validate_python(files.read(file))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in error.errors())
            raise UserError(f"{file}: {'; '.join(problems)}") from None
        found += [SuiteCase(recipe, name, run) for name, run in runs.items() if run and suite in run.suites]
    for case in found:
        if case.twin and (case.twin not in {other.name for other in found} or not case.compared):
            raise UserError(f"{case.name}: `same_as` needs `compare`, and a run {case.twin} in the suite `{suite}`")
    return found


def read_metrics(folder: Path) -> dict[str, Series]:
    """Read the metrics of the newest run or rehearsal in `folder`. The result is empty if none can be read."""
    try:
        return RunFolder(max(folder.glob("rehearsal_*"), default=folder)).metrics
    except UserError:
        return {}


def steps_taken(metrics: dict[str, Series]) -> set[int]:
    return {step for name, series in metrics.items() if name.startswith("train/") for step in series}


def judge(expectation: Expectation, metrics: dict[str, Series]) -> Iterator[Check]:
    """Check that a run took all its steps, and that each expected metric is finite and within its bounds."""
    wanted = set(range(1, expectation.steps + 1))
    taken = wanted & steps_taken(metrics)
    yield Check(f"{len(wanted)} steps", taken == wanted, f"{len(taken)} steps")
    for metric, bounds in expectation.expect.items():
        series = metrics.get(metric, {})
        needed = wanted if metric.startswith("train/") else {expectation.steps}
        if bounds is None:  # switches off an inherited one
            continue
        if missing := sorted(needed - series.keys() | {step for step in series if not math.isfinite(series[step])}):
            yield Check(metric, False, f"no finite value at step {missing[0]}")
            continue
        for statistic, (low, high) in bounds.items():
            value = _STATISTICS[statistic]([series[step] for step in sorted(series)])
            low, high = -math.inf if low is None else low, math.inf if high is None else high
            yield Check(f"{statistic} of {metric} in [{low:g}, {high:g}]", low <= value <= high, f"{value:.6g}")


def compare(case: SuiteCase, metrics: dict[str, Series], other: dict[str, Series], title: str) -> Iterator[Check]:
    """Compare a run's curves with `other`'s. The error is the mean absolute difference over `other`'s mean size."""
    for metric, limit in case.compared.items():
        ours, theirs, name = metrics.get(metric), other.get(metric), f"{metric} within {limit:g} of {title}"
        if not ours or not theirs or ours.keys() != theirs.keys():
            yield Check(name, False, "the two do not have it at the same steps")
            continue
        error = sum(abs(ours[step] - theirs[step]) for step in ours) / (sum(map(abs, theirs.values())) or 1)
        yield Check(name, error <= limit, f"{error:.2g}")
