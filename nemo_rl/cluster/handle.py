"""A handle to a result that goes from worker to worker without passing through the driver."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Handle[T]:
    """A handle to a value. Calling the handle fetches the value.

    When a worker returns a handle, the value goes into its node's shared memory (Ray's object store), and stays there
    until the last handle is dropped. A worker on another node gets it straight from that node. The value
    is lost with the worker that made it, unless it is `lasting`. Ray keeps a small lasting value in the driver.
    """

    fetch: Callable[[], T]
    lasting: bool = False

    @classmethod
    def of(cls, value: T, *, lasting: bool = False) -> "Handle[T]":
        return cls(lambda: value, lasting)

    def __call__(self) -> T:
        return self.fetch()
