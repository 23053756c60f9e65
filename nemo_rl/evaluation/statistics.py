"""Accuracy and pass@k with confidence intervals over prompts, since one prompt's samples are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Tally:
    """How many of one prompt's samples were scored, and how many of those are correct."""

    scored: int
    correct: int


@dataclass(frozen=True)
class Estimate:
    """A mean over `prompts` prompts, with its confidence interval."""

    value: float
    low: float
    high: float
    prompts: int


def pass_at_k(tallies: Sequence[Tally], k: int) -> Estimate | None:
    """The chance that one of k samples is correct, by the unbiased estimator of Chen et al. (2021), equation 1.

    At k = 1 it is the accuracy. A prompt with fewer than k scores is left out; if all are, there is no estimate.
    """
    chances = [1 - math.comb(t.scored - t.correct, k) / math.comb(t.scored, k) for t in tallies if t.scored >= k]
    return mean_with_interval(chances) if chances else None


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """The normal interval of these values in [0, 1], after z²/2 zeros and z²/2 ones are added to them.

    For values of 0 and 1 that is Agresti and Coull's interval. Unlike the plain normal interval or a bootstrap, it
    keeps a width when all values agree, and its coverage holds when a few prompts have all the successes.
    """
    count = len(values) + _Z**2
    centre = (math.fsum(values) + _Z**2 / 2) / count
    variance = (math.fsum(value**2 for value in values) + _Z**2 / 2) / count - centre**2
    half_width = _Z * math.sqrt(variance / count)
    return Estimate(fmean(values), max(centre - half_width, 0.0), min(centre + half_width, 1.0), len(values))
