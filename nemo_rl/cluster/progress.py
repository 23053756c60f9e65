"""What a worker tells the driver during a long call: that it is making progress, and results that are ready early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_ticks = 0
_listener: ContextVar[Callable[[Any], None]] = ContextVar("listener", default=lambda value: None)


def tick() -> None:
    """Record a unit of work, such as a micro-batch or a decoding step. A call that does so is not taken for a hang."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    """The units of work that this process has recorded."""
    return _ticks


def report(value: Any) -> None:
    """Hand a value to the caller of the worker's method that is running, without ending the call."""
    _listener.get()(value)


@contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """Give `listener` what workers `report` during this thread's calls to them. It must not call the workers itself."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
