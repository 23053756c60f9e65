"""Lets a scorer judge its failures once for each rollout, although the rollout's groups are scored apart."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class FailureTally:
    """Collects what scorers `note`, until the rollout has been scored."""

    def __init__(self) -> None:
        self._notes: list[tuple[int, Callable[[list[Any]], None], list[Any]]] = []
        self._lock = threading.Lock()

    @contextmanager
    def collecting(self, group: int = 0) -> Iterator[None]:
        """Take the notes that this thread makes in the block, which are on the rollout's group of this number."""
        token = _TALLY.set((self, group))
        try:
            yield
        finally:
            _TALLY.reset(token)

    def add(self, review: Callable[[list[Any]], None], outcomes: list[Any], group: int = 0) -> None:
        with self._lock:
            self._notes.append((group, review, outcomes))

    def conclude(self) -> None:
        """Have each scorer review all of its outcomes so far. It may warn, or raise to end the run.

        It sees them in the order of the groups, so the failure that it names does not depend on which finished first.
        """
        with self._lock:
            notes, self._notes = self._notes, []
        joined: dict[Callable[[list[Any]], None], list[Any]] = {}
        for _, review, outcomes in sorted(notes, key=lambda own: own[0]):
            joined.setdefault(review, []).extend(outcomes)
        for review, outcomes in joined.items():
            review(outcomes)


_TALLY: ContextVar[tuple[FailureTally, int] | None] = ContextVar("tally", default=None)


def note[T](review: Callable[[list[T]], None], outcomes: list[T]) -> None:
    """Call `review` with these outcomes now or, while a tally is collecting, later with those of the whole rollout."""
    if collecting := _TALLY.get():
        tally, group = collecting
        tally.add(review, outcomes, group)
    else:
        review(outcomes)
