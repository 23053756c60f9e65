"""Combines an environment's `reward_functions` into their weighted mean or sum."""

import math

from nemo_rl.environments.interface import Episode, Reward, Scorer


class CombinedScorer(Scorer):
    """The weighted mean of several scorers. Without `normalize` it is their weighted sum.

    If a part fails, so does the total, unless that part has a weight of 0 and so is only logged. A part that gives NaN
    has skipped the episode and adds nothing, but the total fails if all parts skip.
    """

    def __init__(self, parts: dict[str, Scorer], weights: dict[str, float], *, normalize: bool = True) -> None:
        self._parts = parts
        self._weights = {name: weight for name, weight in weights.items() if weight}
        self._divisor = math.fsum(weights.values()) if normalize else 1

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [reward.total for reward in self.score_parts(episodes)]

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        columns = [scorer.score(episodes) for scorer in self._parts.values()]
        rows = [dict(zip(self._parts, row, strict=True)) for row in zip(*columns, strict=True)]
        return [Reward(self._total(row), row) for row in rows]

    def _total(self, parts: dict[str, float | None]) -> float | None:
        terms = [weight * value for name, weight in self._weights.items() if (value := parts[name]) is not None]
        given = [term for term in terms if not math.isnan(term)]
        if len(terms) < len(self._weights) or not given:
            return None
        return math.fsum(given) / self._divisor
