"""Ranks the points of a sweep by a metric's mean over their seeds, in the terminal and on one page."""

import difflib
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rich.table import Table

from nemo_rl import durable
from nemo_rl.errors import UserError, one_line
from nemo_rl.reporting.chart import chart
from nemo_rl.reporting.findings import findings
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.reporting.page import MAX_RUNS, main_metrics, template
from nemo_rl.run.terminal import console

type Curve = dict[int, float]

_DEFAULTS = ("validation.*/accuracy", "validation.*/(val_)?loss", "train/reward", "train/accuracy", "train/loss")
"""The first of these that every finished run has logged ranks a sweep. An accuracy comes before a loss, because a
sweep may change what the loss means, as one over DPO's β does."""
_UNNAMED = re.compile(r"validation(-default)?/")
_GOALS = {
    "min": r"(.*[/_])?(loss|error|errors|failures|timeouts|drift|kl_penalty|truncation_rate)|timing/train/.+",
    "max": r"(.*[/_])?(accuracy|reward|tokens_per_second|mfu)|train/reward/.+",
}


def goal_of(metric: str | None, mode: str | None) -> str | None:
    """Return `mode`, or else whether a metric's name asks for its `min` or its `max`. With no metric it is None."""
    if mode not in (None, *_GOALS) or (mode and not metric):
        raise UserError("--mode is min or max, and goes with a --metric")
    if mode or not metric:
        return mode
    if goal := next((goal for goal, pattern in _GOALS.items() if re.fullmatch(pattern, metric)), None):
        return goal
    raise UserError(f"it is not plain whether more of {metric} is better; add --mode max or --mode min")


@dataclass
class SeedResult:
    """What a sweep knows of one run. `folder` is its `logger.log_dir`, and `cause` is why it failed."""

    point: dict[str, str]
    seed: int
    folder: Path
    status: str
    cause: str | None
    value: float | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    warnings: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class RankedPoint:
    """The runs of one point. Only those that have finished with a finite value count in its mean."""

    runs: list[SeedResult]
    rank: int | None = None

    def __post_init__(self) -> None:
        self.overrides = [f"{key}={text}" for key, text in self.runs[0].point.items()]
        self.label = " ".join(self.overrides) or "the recipe"
        self.values = [run.value for run in self.runs if run.value is not None]
        self.mean = fmean(self.values) if self.values else None
        self.std = stdev(self.values) if len(self.values) > 1 else None

    def mean_curve(self, name: str) -> Curve:
        """The mean over the runs that count, at the steps that all of them have."""
        curves = [run.curves.get(name, {}) for run in self.runs if run.value is not None]
        shared = [step for step in (curves[0] if curves else ()) if all(step in curve for curve in curves)]
        return {step: fmean(curve[step] for curve in curves) for step in shared}


class Ranking:
    """Reads the runs' folders, and orders `points` from the best. With no `metric`, it chooses one and its `mode`."""

    def __init__(self, runs: Sequence[SeedResult], metric: str | None, mode: str | None) -> None:
        self.runs, self._logged = runs, set[str]()
        for run in runs:
            with suppress(UserError):  # a run that failed early has no metrics
                self._read(run, metric)
        self._finished = [run for run in runs if run.status == "finished"]
        self.metric = metric or self._default_metric()
        self.mode = goal_of(self.metric, mode)
        by_point: dict[str, list[SeedResult]] = {}
        for run in runs:
            by_point.setdefault(str(run.point), []).append(run)
            run.value = _final(self.metric, run.curves.get(self.metric, {})) if run.status == "finished" else None
        points, sign = map(RankedPoint, by_point.values()), -1 if self.mode == "max" else 1

        def order(point: RankedPoint) -> tuple[int, float]:
            """A point that has lost a seed comes after the others, since its mean may be that of its luckiest runs."""
            lost = any(run.value is None and run.status != "unfinished" for run in point.runs)
            return (2, 0) if point.mean is None else (lost, sign * point.mean)

        self.points = sorted(points, key=order)
        places = list(map(order, self.points))
        for point, place in zip(self.points, places, strict=True):
            point.rank = None if point.mean is None else 1 + places.index(place)  # equal points share a rank

    def _read(self, run: SeedResult, metric: str | None) -> None:
        """Keep only the curves that may be shown, since a thousand runs' metrics would not fit in memory."""
        folder = RunFolder(run.folder)
        self._logged |= folder.metrics.keys()
        kept = {metric, *main_metrics(list(folder.metrics))[1]}
        run.curves = {name: curve for name, curve in folder.metrics.items() if name in kept}
        run.warnings = list(findings(folder, []))

    def _default_metric(self) -> str:
        trained = [{name for name, curve in run.curves.items() if max(curve)} for run in self._finished if run.curves]
        shared = sorted(set.intersection(*trained or [set()]), key=lambda name: (not _UNNAMED.match(name), name))
        return next((name for pattern in _DEFAULTS for name in shared if re.fullmatch(pattern, name)), "train/loss")

    def problem(self) -> str | None:
        """Say what is wrong if runs have finished, and none of them has logged the metric."""
        if not self._finished or self.metric in self._logged:
            return None
        near = ", ".join(difflib.get_close_matches(self.metric, self._logged, n=5, cutoff=0)) or "train/loss"
        return f"no run has logged {self.metric}; the same command can rank them by another --metric, such as {near}"

    def notes(self, run: SeedResult) -> list[str]:
        """Say why a run does not count, or why its value is not that of its final model."""
        curve, last = run.curves.get(self.metric, {}), max(map(max, run.curves.values()), default=0)
        if run.status != "finished":
            return [run.status]
        if run.value is None:
            return ["not finite" if curve else "no such metric"]
        return [f"value from step {max(curve)} of {last}"] * (max(curve) < last)

    def results(self) -> dict[str, Any]:
        """Return the ranking as plain data."""
        fields = ("seed", "status", "value", "cause")
        points = [
            {"rank": point.rank, "overrides": point.overrides, "mean": point.mean, "std": point.std}
            | {"runs": [{n: getattr(run, n) for n in fields} | {"folder": str(run.folder)} for run in point.runs]}
            for point in self.points
        ]
        counts = {status: sum(run.status == status for run in self.runs) for status in ("failed", "unfinished")}
        return {"metric": self.metric, "mode": self.mode, **counts, "points": points}

    def print_table(self) -> None:
        table = Table("Rank", "Point", "Mean", "Std", "Seeds", "", box=None, pad_edge=False)
        table.columns[1].overflow = "fold"
        for point in self.points:
            numbers = ("" if value is None else f"{value:.4g}" for value in (point.mean, point.std))
            notes = ", ".join(dict.fromkeys(note for run in point.runs for note in self.notes(run)))
            counted = f"{len(point.values)} of {len(point.runs)}"
            table.add_row(str(point.rank or ""), point.label, *numbers, counted, notes)
        best = "highest" if self.mode == "max" else "lowest"
        console.print(f"\nBy {one_line(self.metric, 200)}, from the {best}:", style="bold")
        console.print(table, soft_wrap=False)
        for run in self.runs:
            if run.cause:
                console.print(one_line(f"{run.folder} failed: {run.cause}", 600), style="red")

    def write_page(self, output: Path) -> None:
        """Write the table, the failures, the best points' mean curves, and the ranking metric of every run."""
        best, runs = [point for point in self.points if point.rank][:MAX_RUNS], self.runs
        last = max((max(curve) for run in runs for curve in run.curves.values()), default=0)
        names = main_metrics(sorted({name for point in best for run in point.runs for name in run.curves}))[1]
        names = dict.fromkeys([self.metric, *names]) if best else ()
        # One chart of all runs is cut into one for each point, so that these have the same axes.
        whole = chart(self.metric, [run.curves.get(self.metric, {}) for p in self.points for run in p.runs], last)
        lines = iter(whole.lines.values())
        each = [replace(whole, lines={at: next(lines) for at in range(len(point.runs))}) for point in self.points]
        values = [value for point in self.points for value in point.values] or [0.0]
        page = template("sweep.html").render(
            ranking=self,
            best=best,
            means=[chart(name, [point.mean_curve(name) for point in best], last) for name in names],
            each=[(point, own) for point, own in zip(self.points, each, strict=True) if any(own.lines.values())],
            low=min(values),
            span=max(values) - min(values) or 1,
        )
        durable.write_text(output, page)


def _final(name: str, curve: Curve) -> float | None:
    """The last validation, or the mean over the last tenth of the steps, since one training step is a small sample."""
    values = list(curve.values())
    values = values[-1:] if name.startswith("validation") else values[-math.ceil(len(values) / 10) :]
    return fmean(values) if values and all(map(math.isfinite, values)) else None
