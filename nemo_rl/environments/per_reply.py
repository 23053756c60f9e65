"""The base class of the built-in environments that score one reply at a time in scorer processes."""

import logging
from abc import abstractmethod
from typing import Any

from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.pool import ScorerPool, ScoringFailure
from nemo_rl.environments.tally import note

logger = logging.getLogger(__name__)


class PerReplyScorer(Scorer):
    """Sends each episode to the pool separately, so that a time-out or a crash costs only that episode's reward."""

    def __init__(self, key: str, pool: ScorerPool) -> None:
        self._key, self._pool = key, pool

    @abstractmethod
    def item(self, episode: Episode) -> Any:
        """Return the picklable input of the pool's function, which returns a reward or a `ScoringFailure`."""

    def score(self, episodes: list[Episode]) -> list[float | None]:
        results = self._pool.map([self.item(episode) for episode in episodes])
        note(self._review, [(episode.source, result) for episode, result in zip(episodes, results, strict=True)])
        return [None if isinstance(result, ScoringFailure) else result for result in results]

    def _review(self, results: list[tuple[str, Any]]) -> None:
        if failed := [(source, result.reason) for source, result in results if isinstance(result, ScoringFailure)]:
            message = "%s could not score %d of %d replies; on one to %s the verifier %s"
            logger.warning(message, self._key, len(failed), len(results), *failed[0])

    def close(self) -> None:
        self._pool.close()
