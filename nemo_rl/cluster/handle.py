"""A handle to a result that goes from worker to worker without passing through the driver."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Handle[T]:
    """A handle to a value. Calling the handle fetches the value.

    When a worker returns a handle, the value goes into its node's shared memory (Ray's object store), and stays there
    until the last handle is dropped. A worker on another node gets it straight from that node.
    """

    fetch: Callable[[], T]

    @classmethod
    def of(cls, value: T) -> "Handle[T]":
        return cls(lambda: value)

    def __call__(self) -> T:
        return self.fetch()
