"""Metrics as sums and counts, so that they reduce exactly however the work was split."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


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


def merge(parts: Iterable[Mapping[str, Mean | Count]]) -> Metrics:
    """Combine the metrics of disjoint pieces of work."""
    merged: Metrics = {}
    for part in parts:
        for name, metric in part.items():
            merged[name] = merged[name] + metric if name in merged else metric  # pyright: ignore[reportOperatorIssue]
    return merged


def values(metrics: Mapping[str, Mean | Count]) -> dict[str, float]:
    """Divide each mean. A mean over nothing has no value and is left out."""
    return {
        name: metric.total if isinstance(metric, Count) else metric.total / metric.count
        for name, metric in metrics.items()
        if isinstance(metric, Count) or metric.count
    }
