"""Chooses the replica for each request: the one whose KV cache holds its prefix, unless that one is too busy."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from nemo_rl.generation.interface import Request, endings

BLOCK = 16
"""Prefixes are compared in blocks of this many tokens, as engines cache them."""
MAX_BYTES = 64 << 20
"""The most memory that remembered prompts take. The oldest are forgotten first."""
_ENTRY_BYTES = 1024  # more than an entry's own overhead, which also keeps the sorted lists short
_MIX = np.random.default_rng(0).integers(2**32, size=BLOCK, dtype=np.uint32) | np.uint32(1)

type _Entry = tuple[bytes, int]
"""A prompt's `_digests`, and a replica that has been sent it."""


class Router:
    """Keeps each replica's load and the prompts that it has been sent. The same calls always give the same choices.

    A load is the tokens of the open requests: their prompts, and the most that they may generate.
    """

    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self.forget()

    def forget(self) -> None:
        """Take note that the replicas' caches have been emptied."""
        self._by_age: OrderedDict[_Entry, None] = OrderedDict()
        self._bytes = 0
        # In sorted order, the prompt that shares the most with a new one is next to where that one would go.
        self._all: list[_Entry] = []
        self._own: list[list[_Entry]] = [[] for _ in self._loads]

    def route(self, requests: Sequence[Request]) -> list[int]:
        """Return each request's replica, and add the request to its load until `release`.

        The largest request is placed first. It goes to the least loaded replica, unless another holds more of its
        prefix and has room. A replica has room while the request brings it nearer to its share of the new load plus
        1.5 times its share of the earlier one, or while it leads the least loaded by less than twice the tokens saved.
        """
        loads, costs, chosen = self._loads, list(map(_cost, requests)), [0] * len(requests)
        limit = (sum(costs) + 1.5 * sum(loads)) / len(loads)
        for index in sorted(range(len(requests)), key=lambda index: -costs[index]):
            replica = loads.index(min(loads))
            if len(loads) > 1 and (digests := _digests(requests[index].prompt)):
                held, holder = self._longest_match(self._all, digests)
                saved = held - self._longest_match(self._own[replica], digests)[0]
                if saved and loads[holder] < max(limit - costs[index] / 2, loads[replica] + 2 * saved):
                    replica = holder
                self._remember((digests, replica))
            chosen[index] = replica
            loads[replica] += costs[index]
        return chosen

    def release(self, replica: int, request: Request) -> None:
        self._loads[replica] -= _cost(request)

    def _longest_match(self, entries: list[_Entry], digests: bytes) -> tuple[int, int]:
        """Return the most leading tokens that one of `entries` shares with a prompt, and that entry's replica."""
        at = bisect.bisect(entries, (digests,))
        matches = [(_shared_tokens(digests, other), replica) for other, replica in entries[max(at - 1, 0) : at + 1]]
        return max(matches, key=lambda match: (match[0], -self._loads[match[1]]), default=(0, 0))

    def _remember(self, entry: _Entry) -> None:
        if entry in self._by_age:
            del self._by_age[entry]
        else:
            self._bytes += len(entry[0]) + _ENTRY_BYTES
            for entries in (self._all, self._own[entry[1]]):
                bisect.insort(entries, entry)
        self._by_age[entry] = None
        while self._bytes > MAX_BYTES:
            del self._by_age[oldest := next(iter(self._by_age))]
            self._bytes -= len(oldest[0]) + _ENTRY_BYTES
            for entries in (self._all, self._own[oldest[1]]):
                del entries[bisect.bisect_left(entries, oldest)]


def _cost(request: Request) -> int:
    stopped = sum(reason == "stop" for _, reason in endings(request.drawn))
    return len(request.prompt) + (len(request.seeds) - stopped) * request.max_new_tokens


def _digests(prompt: Sequence[int]) -> bytes:
    """Return two bytes for each whole block of the prompt. A collision can cost a prefill, but changes no sample."""
    blocks = np.asarray(prompt, np.uint32)[: len(prompt) // BLOCK * BLOCK].reshape(-1, BLOCK)
    return (blocks @ _MIX >> 16).astype(np.uint16).tobytes()


def _shared_tokens(first: bytes, second: bytes) -> int:
    blocks = min(len(first), len(second)) // 2
    differs = np.frombuffer(first, np.uint16, blocks) != np.frombuffer(second, np.uint16, blocks)
    return BLOCK * (at if differs[at := int(differs.argmax())] else blocks)
