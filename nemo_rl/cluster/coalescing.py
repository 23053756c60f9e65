"""`Coalescer`, which lets many threads' calls to a worker share a few requests."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue


class Coalescer[T, R]:
    """Calls `send`, which maps a list of items to their results, for items that threads pass one at a time.

    An item is sent at once if fewer than `requests` are under way. Otherwise it waits, and goes with up to `items` - 1
    others that have waited too. If `send` raises, so do the calls of all its items.
    """

    def __init__(self, send: Callable[[list[T]], list[R]], requests: int, items: int) -> None:
        self._send, self._items = send, items
        self._waiting: SimpleQueue[tuple[T, Future[R]]] = SimpleQueue()
        self._senders = ThreadPoolExecutor(requests, "nemo_rl request")

    def __call__(self, item: T) -> R:
        self._waiting.put((item, future := Future()))
        self._senders.submit(self._send_waiting)
        return future.result()

    def _send_waiting(self) -> None:
        taken: list[tuple[T, Future[R]]] = []
        with suppress(Empty):
            while len(taken) < self._items:
                taken.append(self._waiting.get_nowait())
        try:
            results = self._send([item for item, _ in taken]) if taken else []
        except BaseException as error:
            for _, future in taken:
                future.set_exception(error)
        else:
            for (_, future), result in zip(taken, results, strict=True):
                future.set_result(result)
