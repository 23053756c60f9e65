"""Broadcasts a bucket of tensors from one worker to every worker of a group, device to device, as in a refit.

The driver calls `send` on the source, then `receive` on the receiving group. It carries only the `Bucket`, which
describes the tensors, between the two.
"""

import functools
import secrets
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.cluster.interface import Rank, WorkerGroup
from nemo_rl.cluster.packed import BufferLayout

_TIMEOUT = timedelta(days=7)  # the driver detects hangs itself


@dataclass(frozen=True)
class Link:
    """A broadcast channel from the rank `source` of one group to all `receivers` ranks of a group.

    `store` is the address of the `TCPStore` where the two sides rendezvous, or None if the source belongs to the
    receiving group.
    """

    source: int
    receivers: int
    store: tuple[str, int] | None
    name: str

    @classmethod
    @functools.cache  # each new link would cost a communicator
    def between(cls, senders: WorkerGroup, source: int, receivers: WorkerGroup) -> Self:
        """Return the link from a rank of `senders` to `receivers`."""
        return cls(source, receivers.size, None if senders is receivers else senders.store, secrets.token_hex(8))


@dataclass(frozen=True)
class Bucket:
    """Describes tensors that have been sent. Every receiving worker must `receive` them before the next are sent."""

    link: Link
    contents: BufferLayout


_waiting: dict[Link, Tensor] = {}
_sending: dict[Link, Future[None]] = {}
_sender = ThreadPoolExecutor(1, "nemo_rl sender")


def send(link: Link, tensors: Mapping[str, Tensor], device: torch.device) -> Bucket:
    """Copy the tensors into one buffer and send it, without waiting for the receivers. Call this on the source."""
    contents = BufferLayout.of(tensors)
    buffer = torch.empty(contents.nbytes, dtype=torch.uint8, device=device)
    contents.fill(buffer, tensors)
    if link.store is None:
        _waiting[link] = buffer
    else:
        if link in _sending:
            _sending[link].result()
        _sending[link] = _sender.submit(_broadcast, link, 0, buffer)
    return Bucket(link, contents)


def receive(bucket: Bucket | Mapping[str, Tensor], rank: Rank) -> Mapping[str, Tensor]:
    """Return a bucket's tensors. This is a collective over the receiving group.

    Plain tensors, such as those that the driver has read from a file, are returned unchanged.
    """
    if not isinstance(bucket, Bucket):
        return bucket
    link = bucket.link
    own = link.store is None and link.source == rank.index
    buffer = _waiting.pop(link) if own else torch.empty(bucket.contents.nbytes, dtype=torch.uint8, device=rank.device)
    if link.store is None:
        dist.broadcast(buffer, link.source)
    else:
        _broadcast(link, 1 + rank.index, buffer)
    return bucket.contents.views(buffer)


def _broadcast(link: Link, member: int, buffer: Tensor) -> None:
    if not buffer.is_cpu:
        torch.accelerator.set_device_index(buffer.device)  # each thread has its own current device
    carried = buffer if buffer.is_cuda else buffer.cpu()  # only NCCL and gloo groups can be made standalone
    _communicator(link, member, buffer.is_cuda).broadcast([carried], dist.BroadcastOptions()).wait()
    if not buffer.is_cpu:
        buffer.copy_(carried)
        torch.accelerator.current_stream().synchronize()


@functools.cache
def _communicator(link: Link, member: int, cuda: bool) -> Any:
    """The link's own NCCL or gloo group, in which the source is member 0 and the receivers follow."""
    assert link.store
    store = dist.PrefixStore(link.name, dist.TCPStore(*link.store, is_master=False, timeout=_TIMEOUT))
    backend: Any = dist.ProcessGroupNCCL if cuda else dist.ProcessGroupGloo  # pyright: ignore[reportAttributeAccessIssue]
    return backend(store, member, 1 + link.receivers, _TIMEOUT)
