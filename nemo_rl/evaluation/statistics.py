"""Accuracy and pass@k with confidence intervals over prompts, since one prompt's samples are not independent."""

import math
import operator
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
    chances = [_chance(tally, k) for tally in tallies if tally.scored >= k]
    return mean_with_interval(chances) if chances else None


def paired_difference(tallies: Sequence[Tally], baseline: Sequence[Tally], k: int) -> Estimate | None:
    """A model's pass@k less the baseline's, over the prompts for which both have k scores.

    The interval is that of `mean_with_interval`, stretched to the range of a prompt's difference, -1 to 1. It is taken
    over the differences, so how much the prompts vary in difficulty does not widen it.
    """
    pairs = [
        (ours, theirs) for ours, theirs in zip(tallies, baseline, strict=True) if ours.scored >= k <= theirs.scored
    ]
    return _mean_difference([_chance(ours, k) - _chance(theirs, k) for ours, theirs in pairs], 1, clamp=True)


def reward_difference(rewards: Sequence[float], baseline: Sequence[float]) -> Estimate | None:
    """The same for each prompt's mean reward, which is NaN if it has none.

    A reward has no known range, so the largest difference of any prompt stands for it, and is no limit.
    """
    differences = [own for own in map(operator.sub, rewards, baseline) if not math.isnan(own)]
    return _mean_difference(differences, max(map(abs, differences), default=0) or 1, clamp=False)


def _mean_difference(differences: Sequence[float], bound: float, *, clamp: bool) -> Estimate | None:
    if not differences:
        return None
    unit = mean_with_interval([(1 + difference / bound) / 2 for difference in differences], clamp=clamp)
    return Estimate(fmean(differences), bound * (2 * unit.low - 1), bound * (2 * unit.high - 1), len(differences))


def _chance(tally: Tally, k: int) -> float:
    return 1 - math.comb(tally.scored - tally.correct, k) / math.comb(tally.scored, k)


def mean_with_interval(values: Sequence[float], *, clamp: bool = True) -> Estimate:
    """The normal interval of these values in [0, 1], after z²/2 zeros and z²/2 ones are added to them.

    For values of 0 and 1 that is Agresti and Coull's interval. Unlike the plain normal interval or a bootstrap, it
    keeps a width when all values agree, and its coverage holds when a few prompts have all the successes.
    """
    count = len(values) + _Z**2
    centre = (math.fsum(values) + _Z**2 / 2) / count
    variance = (math.fsum(value**2 for value in values) + _Z**2 / 2) / count - centre**2
    half_width = _Z * math.sqrt(variance / count)
    low, high = centre - half_width, centre + half_width
    return Estimate(fmean(values), max(low, 0.0) if clamp else low, min(high, 1.0) if clamp else high, len(values))
