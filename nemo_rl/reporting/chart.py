"""Computes the geometry of a line chart. The template `chart.svg` draws it."""

import itertools
import math
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 52, 346, 10, 160
BUCKETS = 300


@dataclass(frozen=True)
class Chart:
    """A metric's chart in SVG coordinates.

    `lines` maps each run's index to its line segments, which are lists of (x, y, tooltip) and break where a value is
    not finite. Each tick is (position, label).
    """

    name: str
    lines: dict[int, list[list[tuple[float, float, str]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(name: str, curves: list[dict[int, float]], last_step: int) -> Chart:
    """Lay out one chart with an x axis from 0 to `last_step`. Each of `curves` maps steps to values."""
    finite = [value for curve in curves for value in curve.values() if math.isfinite(value)] or [0.0]
    low, high, last_step = min(finite), max(finite), max(last_step, 1)
    if high - low <= 1e-9 * abs(high) + 1e-30:  # flat
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit, stride = _round_up((high - low) / 5), max(1, int(_round_up(last_step / 5)))
    marks = [unit * n for n in range(math.floor(low / unit + 1e-9), math.ceil(high / unit - 1e-9) + 1)]
    digits = max(3, 1 + math.floor(math.log10(max(-marks[0], marks[-1]))) - math.floor(math.log10(unit)))

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - marks[0]) / (marks[-1] - marks[0]), 1)

    def segments(curve: dict[int, float]) -> list[list[tuple[float, float, str]]]:
        parts = itertools.groupby(_downsampled(curve), lambda point: math.isfinite(point[1]))
        return [[(x(s), y(v), f"step {s}: {v:.6g}") for s, v in part] for drawn, part in parts if drawn]

    return Chart(
        name,
        {index: segments(curve) for index, curve in enumerate(curves)},
        [(x(step), f"{step:,}") for step in range(0, last_step + 1, stride)],
        [(y(mark), f"{mark:.{digits}g}") for mark in marks],
    )


def _round_up(size: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(size))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= size * (1 - 1e-9))


def _downsampled(curve: dict[int, float]) -> list[tuple[int, float]]:
    """Keep the lowest and highest point of each bucket, so that a long run makes a small page and keeps its spikes."""
    kept = set()
    for bucket in itertools.batched(curve, len(curve) // BUCKETS + 1):
        steps = [step for step in bucket if math.isfinite(curve[step])] or bucket
        kept |= {min(steps, key=curve.__getitem__), max(steps, key=curve.__getitem__)}
    return [(step, curve[step]) for step in sorted(kept)]
