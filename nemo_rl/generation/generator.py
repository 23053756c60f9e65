"""Every engine as the driver sees it: requests are spread over replicas, and weights are sent to them."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nemo_rl.cluster.interface import Remote, WorkerGroup
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Completion, Request, Sampling, Ticket
from nemo_rl.training.interface import Weights


@dataclass(frozen=True)
class Traits:
    """What the driver must know of an engine.

    Attributes:
        replica_size: the adjacent workers that make one copy of the model.
        max_length: the most tokens in a sample, if the engine has a limit.
        takes_turns: whether it shares devices with a trainer that must make room for it.
        interruptible: whether workers come back every moment, for other threads' requests and weights.
    """

    vocabulary: int
    replica_size: int = 1
    max_length: int | None = None
    takes_turns: bool = False
    interruptible: bool = False
    takes_images: bool = False


class WorkerGenerator:
    """Implements `Generator`. It has no thread of its own: whichever caller is waiting drives the workers for all."""

    def __init__(self, workers: WorkerGroup, remote: Remote, traits: Traits) -> None:
        self._group, self._remote, self._traits = workers, remote, traits
        self._turn, self._next_in_line = threading.Lock(), threading.Lock()
        self._news, self._driven = threading.Condition(), False
        self._numbers = itertools.count()
        self._unsent: list[list[Ticket]] = [[] for _ in range(workers.size // traits.replica_size)]
        self._open: dict[int, tuple[int, Request]] = {}  # with its replica
        self._done: dict[int, list[Completion] | BaseException] = {}
        self._loaded = False

    def load_weights(self, weights: Weights) -> None:
        with self._taking_turns():
            self._loaded = False
            local = self._remote.local
            if weights.model is not None and hasattr(local, "read_in_place"):
                self._remote.call("read_in_place", weights.model)
            else:
                self._refit(weights)
            self._loaded = True

    def _refit(self, weights: Weights) -> None:
        """On shared devices, the engine's cache and the trainer's weights are never there together."""
        if self._traits.takes_turns:
            weights.offload(keep_weights=True)
        self._remote.call("begin_refit")
        for bucket in weights.buckets(self._group):
            self._remote.call("load_bucket", bucket)
        if self._traits.takes_turns:
            weights.offload(keep_weights=False)
        self._remote.call("end_refit")

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        requests = [self._checked(request) for request in requests]
        with self._taking_turns():
            if not self._loaded:
                raise RunError("the engine has no weights; `load_weights` must succeed before `generate`")
            numbers = self._enter(requests, sampling)
        self._wait_for(numbers)
        results = [self._done.pop(number) for number in numbers]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # pyright: ignore[reportReturnType]

    def _wait_for(self, numbers: list[int]) -> None:
        """One caller drives. If all took turns at it, each would wait a lap of the others to enter and to leave."""

        def answered() -> bool:
            return all(number in self._done for number in numbers)

        with self._news:
            self._news.wait_for(lambda: answered() or not self._driven)
            if answered():
                return
            self._driven = True
        try:
            while not answered():
                with self._taking_turns():
                    self._advance()
                if self._done:
                    with self._news:
                        self._news.notify_all()
        finally:
            with self._news:
                self._driven = False
                self._news.notify_all()

    def sleep(self) -> bool:
        with self._taking_turns():
            loaded, self._loaded = self._loaded, False
            self._loaded = not any(self._remote.call("sleep")) and loaded
            return not self._loaded

    def close(self) -> None:
        if self._remote.local is not None:  # other workers' engines end with their group
            self._remote.call("close")

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        """A lock alone is unfair: the thread that drives the workers would take it again at once."""
        with self._next_in_line:
            self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    def _enter(self, requests: Sequence[Request], sampling: Sampling) -> list[int]:
        numbers, loads = [next(self._numbers) for _ in requests], [0] * len(self._unsent)
        for replica, request in self._open.values():
            loads[replica] += _tokens(request)
        for replica, share in enumerate(spread(requests, loads)):
            for index in share:
                if requests[index].seeds:
                    self._unsent[replica].append(Ticket(numbers[index], requests[index], sampling))
                    self._open[numbers[index]] = replica, requests[index]
                else:
                    self._done[numbers[index]] = []
        return numbers

    def _advance(self) -> None:
        size, unsent = self._traits.replica_size, self._unsent
        self._unsent = [[] for _ in unsent]
        try:
            shares = [(unsent[rank // size], not self._traits.interruptible) for rank in range(self._group.size)]
            for finished in self._remote.scatter("advance", shares)[::size]:
                self._done |= {number: group for number, group in finished.items() if self._open.pop(number, None)}
        except Exception as error:  # every caller's requests are lost with it
            self._done |= dict.fromkeys(self._open, error)
            self._open.clear()

    def _checked(self, request: Request) -> Request:
        vocabulary, limit, room = self._traits.vocabulary, self._traits.max_length, request.max_new_tokens
        if request.images and not self._traits.takes_images:
            raise UserError("a prompt has images, but the engine was built for text; set policy.is_vlm=true")
        if not len(request.prompt):
            raise UserError("a prompt has no tokens, so there is nothing to continue; check the data and its template")
        if (room := min(room, limit - len(request.prompt)) if limit else room) < 1:
            raise UserError(
                f"a prompt of {len(request.prompt)} tokens leaves no room to generate; "
                "raise policy.max_total_sequence_length, and the engine's own limit if the recipe sets one"
            )
        for token in (min(request.prompt), max(request.prompt)):
            if not 0 <= token < vocabulary:
                raise UserError(
                    f"a prompt has the token id {token}, but the model's ids are 0 to {vocabulary - 1}; "
                    "set policy.tokenizer.name to the model's own tokenizer"
                )
        return replace(request, max_new_tokens=room)


def spread(requests: Sequence[Request], loads: Sequence[int]) -> list[list[int]]:
    """For each replica, the indices of its requests: the one with most tokens goes to the least loaded, and so on."""
    shares: list[list[int]] = [[] for _ in loads]
    loads = list(loads)
    for index in sorted(range(len(requests)), key=lambda index: -_tokens(requests[index])):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += _tokens(requests[index])
    return shares


def _tokens(request: Request) -> int:
    return len(request.prompt) + len(request.seeds) * request.max_new_tokens
