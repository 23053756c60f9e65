"""Moves a model's tensors from the ranks of a trainer to every worker of a group, device to device, as in a refit.

The driver plans the buckets, and calls each side once. The ranks of a pipeline stage gather a bucket on one of them, in
turn. That rank sends it to one receiver, its relay, which broadcasts it to the others, and each of them loads it. While
one bucket is loaded, the next is broadcast and later ones are gathered and sent. A rank that is both trainer and
receiver is its own relay.

On every worker, one thread starts all collectives, in the order of the plan. They therefore complete even where a
device runs them one after the other.
"""

import contextlib
import functools
import itertools
import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.cluster.interface import Rank, WorkerGroup
from nemo_rl.cluster.link import Link, LinkError, in_background
from nemo_rl.cluster.packed import BufferLayout
from nemo_rl.errors import RunError

_HELD = 2
"""The most buckets that a rank holds on their way from a sender to a relay."""
_AHEAD = 8
"""The most buckets on their way to all relays together. A broadcast can use all of a node's network cards, and a
sender only its own."""

type Gather = Callable[[str, int], Tensor]
"""Gathers the named tensor on a rank of its stage, counted from the stage's first. The stage's ranks call together."""


@dataclass(frozen=True)
class Bucket:
    """Tensors that the ranks `stage` gather on the rank `sender`, or with None on every rank of the group."""

    contents: BufferLayout
    stage: range
    sender: int | None


@dataclass(frozen=True)
class Transfer:
    """What every worker is told of a transfer. Between two groups it has a `link`, and each sender's relay."""

    buckets: Sequence[Bucket]
    link: Link | None = None
    relays: Mapping[int | None, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Supply:
    """A group's tensors, ready to be transferred. `send` has each of the `workers` call this module's `send`."""

    workers: WorkerGroup
    buckets: Sequence[Bucket]
    send: Callable[[Transfer], object]


# On the driver.


def take_turns(stages: Sequence[tuple[range, Sequence[BufferLayout]]], senders: int) -> list[Bucket]:
    """Interleave the stages' buckets, so that all stages work at once. The first `senders` ranks of each take turns."""
    own = [[Bucket(one, ranks, ranks[at % senders]) for at, one in enumerate(layouts)] for ranks, layouts in stages]
    return [bucket for row in itertools.zip_longest(*own) for bucket in row if bucket]


_links = weakref.WeakKeyDictionary[WorkerGroup, tuple[Any, Link, dict[int | None, int]]]()
"""By receiving group: the addresses of both groups' stores, the link between them, and its relays."""


def run(source: Supply, receivers: WorkerGroup, receive: Callable[[Transfer], object]) -> None:
    """Transfer the tensors. `receive` has each of the `receivers` call this module's `receive`.

    If one of two groups fails, this raises its error, and the other group can take part in a new transfer.
    """
    senders = source.workers
    if senders.store == receivers.store:  # the same workers, which may be the driver alone
        source.send(transfer := Transfer(source.buckets))
        receive(transfer)
        return

    def cut(link: Link) -> None:
        senders.interrupt(link.cut)
        receivers.interrupt(link.cut)

    stores = senders.store, receivers.store
    if (kept := _links.pop(receivers, None)) and kept[0] != stores:  # a group has been formed anew
        cut(kept[1])  # or its communicators would keep their device memory
        kept = None
    _, link, relays = kept or (stores, Link(next(filter(None, stores)), secrets.token_hex(8)), {})
    for bucket in source.buckets:  # a sender keeps its relay, and so needs a single communicator of two ranks
        relays.setdefault(bucket.sender, len(relays) % receivers.size)

    def take_part(group: WorkerGroup, call: Callable[[Transfer], object]) -> None:
        try:
            call(Transfer(source.buckets, link, relays))
        except BaseException as error:
            cut(link)
            if isinstance(error, LinkError):
                group.create(repr)  # any call raises if one of this group's own workers is the lost peer
            raise

    def send_in_turn(transfer: Transfer) -> None:
        with senders.reserved():
            senders_are_free.set()
            source.send(transfer)

    senders_are_free = threading.Event()
    sending = in_background(take_part, senders, send_in_turn)
    senders_are_free.wait()  # receivers that waited out another thread's long training call would seem to hang
    try:
        take_part(receivers, receive)
    except Exception:
        if (cause := sending.exception()) is None or isinstance(cause, LinkError):
            raise
    sending.result()
    _links[receivers] = stores, link, relays


# On the workers.

_offered: list[Gather] = []
"""What `send` leaves for the `receive` that follows it in the same process."""


def send(transfer: Transfer, rank: Rank, gather: Gather) -> None:
    """Gather this stage's buckets, and send this rank's share of them."""
    if transfer.link is None:
        _offered[:] = [gather]
        return
    end, device, pair = transfer.link.end(), _carrier(rank), f"from {rank.index}"
    end.waiting_is_progress = True
    buckets = deque(bucket for bucket in transfer.buckets if rank.index in bucket.stage)
    under_way: deque[Any] = deque()

    def wait_until_left(most: int) -> None:
        while len(under_way) > most:
            end.wait((work := under_way.popleft()).is_completed, work.wait)

    try:
        end.connect([(pair, 0, 2)] * any(bucket.sender == rank.index for bucket in buckets), device)
        while buckets:
            wait_until_left(_HELD - (buckets[0].sender == rank.index))
            if (buffer := _gathered(buckets.popleft(), rank, gather, device)) is not None:
                under_way.append(end.broadcast(pair, buffer, 0))
            del buffer
        wait_until_left(0)
    except LinkError:
        for bucket in buckets:  # or the stage's other ranks would be left in a collective
            _gathered(bucket, rank, gather, device)
        raise


def receive(transfer: Transfer, rank: Rank, load: Callable[[Mapping[str, Tensor]], None]) -> None:
    """Pass each bucket's tensors to `load`, which runs on another thread. This is a collective over the group."""
    route = _Relayed(transfer, rank) if transfer.link else _Colocated(transfer, rank)
    stream = _side_stream(rank.device, "load")

    def load_bucket(bucket: Bucket, buffer: Tensor) -> None:
        with stream or contextlib.nullcontext():
            if stream and not buffer.is_cpu:
                buffer.record_stream(stream)  # `load` may hold a tensor back, and read it along with a later bucket
            load(bucket.contents.views(buffer))
        if stream:
            stream.synchronize()

    if stream:
        torch.accelerator.current_stream().synchronize()  # the engine may still be reading its weights
    loading = None
    with ThreadPoolExecutor(1, "nemo_rl loader", _use_device, (rank.device,)) as loader:
        for bucket, buffer in route.arrivals():
            # This waits for the last bucket to be loaded. If that failed, the other ranks still need this one to relay.
            if not (loading and loading.exception()):
                loading = loader.submit(load_bucket, bucket, buffer)
    if loading:
        loading.result()


class _Route(ABC):
    """The way of the buckets to one receiver: `_fetch` brings a bucket to its relay, and `_broadcast` to the others."""

    def __init__(self, transfer: Transfer, rank: Rank, relays: list[int | None], device: torch.device) -> None:
        self._buckets, self._rank, self._relays, self._device = transfer.buckets, rank, relays, device

    @abstractmethod
    def _fetch(self, index: int) -> tuple[Tensor, Any] | None:
        """Start to bring a bucket to its relay, where this returns its buffer and the work to wait for."""

    @abstractmethod
    def _broadcast(self, buffer: Tensor, relay: int) -> Any:
        """Start a broadcast to all receivers, and return the work to wait for."""

    @abstractmethod
    def _wait(self, work: Any) -> None:
        """Block the host until the work, which may be None, is complete on the device."""

    def arrivals(self) -> Iterator[tuple[Bucket, Tensor]]:
        """Yield each bucket once it has arrived. The next one is then being broadcast, and later ones fetched."""
        count, relays, stream = len(self._buckets), self._relays, _side_stream(self._device, "broadcast")
        spreads = self._rank.world_size > 1 and None not in relays
        ahead = 1 if None in relays else max(n for n in range(1, _AHEAD + 1) if _most_alike(relays, n) <= _HELD)
        fetched = deque(self._fetch(index) for index in range(min(ahead, count)))
        arriving: deque[tuple[Bucket, Tensor, Any]] = deque()
        for index, (bucket, relay) in enumerate(zip(self._buckets, relays, strict=True)):
            buffer, work = fetched.popleft() or (None, None)
            self._wait(work)
            with stream or contextlib.nullcontext():  # on the current one, it would wait for later buckets' gathers
                buffer = _buffer(bucket, self._device) if buffer is None else buffer
                arriving.append((bucket, buffer, self._broadcast(buffer, relay or 0) if spreads else None))
            if index + ahead < count:
                fetched.append(self._fetch(index + ahead))
            while len(arriving) > (spreads and index + 1 < count):
                bucket, buffer, work = arriving.popleft()
                self._wait(work)
                yield bucket, buffer


class _Relayed(_Route):
    """From another group, over a link."""

    def __init__(self, transfer: Transfer, rank: Rank) -> None:
        assert transfer.link
        senders, relay = dict.fromkeys(bucket.sender for bucket in transfer.buckets), transfer.relays
        super().__init__(transfer, rank, [relay[bucket.sender] for bucket in transfer.buckets], _carrier(rank))
        self._end = transfer.link.end()
        pairs = [(f"from {sender}", 1, 2) for sender in senders if relay[sender] == rank.index]
        self._end.connect(pairs + [("receivers", rank.index, rank.world_size)] * (rank.world_size > 1), self._device)

    def _fetch(self, index: int) -> tuple[Tensor, Any] | None:
        if self._relays[index] != self._rank.index:
            return None
        buffer = _buffer(bucket := self._buckets[index], self._device)
        return buffer, self._end.broadcast(f"from {bucket.sender}", buffer, 0)

    def _broadcast(self, buffer: Tensor, relay: int) -> Any:
        return self._end.broadcast("receivers", buffer, relay)

    def _wait(self, work: Any) -> None:
        if work:
            self._end.wait(work.is_completed, work.wait)


class _Colocated(_Route):
    """From a trainer on the same workers, over their own process group."""

    def __init__(self, transfer: Transfer, rank: Rank) -> None:
        super().__init__(transfer, rank, [bucket.sender for bucket in transfer.buckets], rank.device)
        self._gather = _offered.pop()

    def _fetch(self, index: int) -> tuple[Tensor, Any] | None:
        bucket, device = self._buckets[index], self._device
        if self._rank.index not in bucket.stage:
            return None
        if (buffer := _gathered(bucket, self._rank, self._gather, device)) is None:
            return None
        return buffer, None if device.type == "cpu" else torch.accelerator.current_stream().record_event()

    def _broadcast(self, buffer: Tensor, relay: int) -> Any:
        return dist.broadcast(buffer, relay, async_op=True)

    def _wait(self, work: Any) -> None:
        if isinstance(work, torch.Event):
            work.synchronize()
        elif work:
            with (stream := _side_stream(self._device, "wait")) or contextlib.nullcontext():
                work.wait()  # NCCL has the current stream wait, and not the host
            if stream:
                stream.synchronize()


def _gathered(bucket: Bucket, rank: Rank, gather: Gather, device: torch.device) -> Tensor | None:
    """Take part in gathering a bucket. Its sender returns the buffer, which the current stream may still be filling."""
    sender = rank.index if bucket.sender is None else bucket.sender
    buffer = _buffer(bucket, device) if sender == rank.index else None
    views = {} if buffer is None else bucket.contents.views(buffer)
    for name, (_, shape, _) in bucket.contents.entries.items():
        tensor = gather(name, sender - bucket.stage.start)
        if views and tensor.shape != shape:  # `copy_` would broadcast
            raise RunError(f"the trainer gathered `{name}` as {list(tensor.shape)}, but lists it as {list(shape)}")
        if views:
            views[name].copy_(tensor.detach())
    return buffer


def _most_alike(relays: list[int | None], window: int) -> int:
    """The most buckets that one relay has among any `window` consecutive ones."""
    return max((relays[at : at + window].count(relay) for at, relay in enumerate(relays)), default=0)


def _buffer(bucket: Bucket, device: torch.device) -> Tensor:
    return torch.empty(bucket.contents.nbytes, dtype=torch.uint8, device=device)


def _carrier(rank: Rank) -> torch.device:
    """Where a link's buffers are. Only NCCL and gloo groups can be made apart from the default process group."""
    return rank.device if rank.device.type == "cuda" else torch.device("cpu")


@functools.cache  # the allocator keeps memory for each stream
def _side_stream(device: torch.device, purpose: str) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.Stream(device)


def _use_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)  # each thread has its own current device
