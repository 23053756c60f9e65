"""NCCL or gloo communicators between two worker groups, which can be given up without harm to either group.

A group's own process group cannot be repaired once a member has left a collective. Whatever may wait for the other
group therefore runs on a `Link`, and when one side fails, the driver cuts the link and the next transfer makes another.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.errors import RunError

_TIMEOUT = timedelta(days=7)  # the driver detects hangs itself
_POLL_S = 0.0005


class LinkError(RunError):
    """A link was cut, or lost its peer. It is usually only the consequence of another failure."""


@dataclass(frozen=True)
class Link:
    """The address of the `TCPStore` where the two sides rendezvous, and the link's own prefix there."""

    store: tuple[str, int]
    name: str

    def end(self) -> "LinkEnd":
        """Return this worker's end of the link."""
        return _ends.setdefault(self, LinkEnd(self))

    def cut(self) -> None:
        """Make this worker's waits on the link raise `LinkError`, now and later. Any thread may call it."""
        self.end().cut()


class LinkEnd:
    """One worker's communicators of a link, by name. They are kept from one transfer to the next."""

    waiting_is_progress = False
    """Set on one side only, so that a hang of the other side is not also taken for a hang of this one."""

    def __init__(self, link: Link) -> None:
        self._link, self._is_cut = link, threading.Event()
        self._communicators: dict[str, Any] = {}  # never dropped: gloo's destructor waits for unfinished work

    def connect(self, wanted: Iterable[tuple[str, int, int]], device: torch.device) -> None:
        """Make the communicators that are missing, in order. Each is given as (name, own rank in it, size)."""
        if missing := [one for one in wanted if one[0] not in self._communicators]:
            connected = in_background(self._connect, missing, device)  # a rendezvous cannot be interrupted
            self.wait(connected.done, connected.result)

    def _connect(self, missing: list[tuple[str, int, int]], device: torch.device) -> None:
        if device.type == "cuda":
            torch.accelerator.set_device_index(device)
        server = dist.TCPStore(*self._link.store, is_master=False, timeout=_TIMEOUT)
        create: Any = _nccl_group if device.type == "cuda" else dist.ProcessGroupGloo  # pyright: ignore[reportAttributeAccessIssue]
        try:
            for name, rank, size in missing:
                store = dist.PrefixStore(f"{self._link.name}/{name}", server)
                self._communicators[name] = create(store, rank, size, _TIMEOUT)
                work = self.broadcast(name, torch.empty(1, device=device), 0)  # the first one blocks, to connect
                self.wait(work.is_completed, work.wait)
        finally:
            if self._is_cut.is_set():
                self.cut()

    def broadcast(self, name: str, buffer: Tensor, root: int) -> Any:
        """Start a broadcast, which follows the work on the current stream, and return its `Work`."""
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._unless_broken(lambda: self._communicators[name].broadcast([buffer], options))

    def wait(self, done: Callable[[], bool], result: Callable[[], object]) -> None:
        """Wait until `done`, and then call `result`, which raises if the work has failed."""
        while not self._unless_broken(done):
            if self.waiting_is_progress:
                progress.tick()
            self._is_cut.wait(_POLL_S)
        self._unless_broken(result)

    def _unless_broken[T](self, action: Callable[[], T]) -> T:
        if self._is_cut.is_set():
            raise LinkError("the refit was given up, because one of its workers has failed")
        try:
            return action()
        except LinkError:
            raise
        except RuntimeError as error:
            raise LinkError(f"the refit lost its connection to another worker: {error}") from error

    def cut(self) -> None:
        self._is_cut.set()
        # Aborting ends NCCL's kernels. It also frees memory, which waits for the kernels of the other communicators.
        for communicator in list(self._communicators.values()):
            in_background(communicator.abort)


_ends: dict[Link, LinkEnd] = {}


def _nccl_group(*args: Any) -> Any:
    """Create an NCCL group whose watchdog does not end the process when a peer is lost, as it does by default."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"  # which a group reads once, when it is created
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        return dist.ProcessGroupNCCL(*args)  # pyright: ignore[reportAttributeAccessIssue]
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def in_background[T](function: Callable[..., T], *args: Any) -> Future[T]:
    """Run a function on a thread of its own. Unlike an executor's, the process does not wait for it when it exits."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="nemo_rl link", daemon=True).start()
    return future
