"""Lets a scorer judge its failures once for each rollout, although the rollout's groups are scored apart."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class FailureTally:
    """Collects what scorers `note`, until the rollout has been scored."""

    def __init__(self) -> None:
        self._notes: dict[Callable[[list[Any]], None], list[Any]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Take the notes that this thread makes in the block."""
        token = _TALLY.set(self)
        try:
            yield
        finally:
            _TALLY.reset(token)

    def add(self, review: Callable[[list[Any]], None], outcomes: list[Any]) -> None:
        with self._lock:
            self._notes.setdefault(review, []).extend(outcomes)

    def conclude(self) -> None:
        """Have each scorer review all of its outcomes so far. It may warn, or raise to end the run."""
        with self._lock:
            notes, self._notes = self._notes, {}
        for review, outcomes in notes.items():
            review(outcomes)


_TALLY: ContextVar[FailureTally | None] = ContextVar("tally", default=None)


def note[T](review: Callable[[list[T]], None], outcomes: list[T]) -> None:
    """Call `review` with these outcomes now or, while a tally is collecting, later with those of the whole rollout."""
    if tally := _TALLY.get():
        tally.add(review, outcomes)
    else:
        review(outcomes)
