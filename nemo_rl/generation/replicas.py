"""The replicas of an engine, each of which is replaced and refitted when it is lost.

A replica is lost when one of its Ray workers dies or hangs, or when a hosted engine's process dies, hangs or raises.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nemo_rl.cluster.interface import Lost, Remote, WorkerError
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)


class Replicas:
    """Calls the generation workers by replica, each of which is `size` adjacent ones. One thread may call at a time."""

    def __init__(self, remote: Remote, count: int, size: int, max_restarts: int) -> None:
        self._remote, self._count, self._size, self._max_restarts = remote, count, size, max_restarts
        self._lost: dict[int, str] = {}  # the causes
        self._without_weights: set[int] = set()
        self._restarts: Counter[int] = Counter()
        self.closed = False
        """Once it is set, nothing is replaced."""

    def call(self, method: str, args: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """Call a method, with one tuple of arguments for each replica. Returns the results of those that are not lost.

        The lost ones stay so until `mend`.
        """
        answers = self._remote.scatter_to_survivors(method, self._by_rank(args or [()] * self._count), self._size)
        for rank, answer in enumerate(answers):
            if isinstance(answer, Lost):
                self._lost.setdefault(rank // self._size, answer.cause)
        return [answer for replica, answer in enumerate(answers[:: self._size]) if replica not in self._lost]

    def mend(
        self,
        make_room: Callable[[], object],
        refill: Callable[[Collection[int]], object],
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Replace the lost replicas and run `then`. If a replica is lost meanwhile, all of that is done again.

        `make_room` runs before engines start. `refill` gets the new replicas, and runs a refit that only they take.
        """
        while True:
            self._count_restarts()
            try:
                if self._lost:
                    make_room()
                    self._restart()
                if new := self._without_weights:
                    self._remote.scatter("stand_by", self._by_rank([(at not in new,) for at in range(self._count)]))
                    refill(new)
                    self._remote.call("stand_by", False)
                    new.clear()
                then()
                return
            except RunError:
                if self.closed or not self._finds_a_loss():
                    raise

    def _count_restarts(self) -> None:
        """Announce the replacement of each lost replica, or raise if one has had all that it may."""
        for replica, cause in self._lost.items():
            if (restarts := self._restarts[replica]) >= self._max_restarts:
                raise WorkerError(
                    f"{cause}\nGeneration replica {replica} has been replaced {restarts} times, which is all that "
                    "cluster.max_engine_restarts allows."
                )
        for replica, cause in self._lost.items():
            self._restarts[replica] += 1
            logger.warning(
                "%s\nReplacing generation replica %d (%d of %d), which gets the weights and its requests again.",
                *(cause, replica, self._restarts[replica], self._max_restarts),
            )

    def _restart(self) -> None:
        self._without_weights.update(self._lost)
        self._remote.replace_lost()
        self._remote.scatter("start", self._by_rank([(replica in self._lost,) for replica in range(self._count)]))
        self._lost = {}

    def _finds_a_loss(self) -> bool:
        """Ask the workers which of them are lost now, after an error that may have had another cause."""
        self._lost = {}
        try:
            self.call("loss")
        except RunError:  # a worker that cannot be replaced is lost, which the first error has said
            return False
        return bool(self._lost)

    def _by_rank[T](self, by_replica: Sequence[T]) -> list[T]:
        return [own for own in by_replica for _ in range(self._size)]
