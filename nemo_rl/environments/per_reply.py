"""The base of built-in environments that judge one reply at a time, in processes that can be killed."""

import logging
from abc import abstractmethod
from typing import Any

from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.pool import Lost, Pool

logger = logging.getLogger(__name__)


class PerReplyScorer(Scorer):
    def __init__(self, key: str, pool: Pool) -> None:
        self._key, self._pool = key, pool

    @abstractmethod
    def item(self, episode: Episode) -> Any:
        """What the pool's function is given. It returns the reward, or `Lost`."""

    def score(self, episodes: list[Episode]) -> list[float | None]:
        results = self._pool.map([self.item(episode) for episode in episodes])
        if lost := [(e.source, r.reason) for e, r in zip(episodes, results, strict=True) if isinstance(r, Lost)]:
            message = "%s could not score %d of %d replies; on one to %s the verifier %s"
            logger.warning(message, self._key, len(lost), len(episodes), *lost[0])
        return [None if isinstance(result, Lost) else result for result in results]

    def close(self) -> None:
        self._pool.close()
