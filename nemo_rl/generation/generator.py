"""The driver's client for every engine. It spreads requests over the engine's replicas, and sends them weights."""

import itertools
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.cluster import progress, transfer
from nemo_rl.cluster.interface import Remote, WorkerGroup
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Completion, OnResult, PromptTooLong, QueuedRequest, Request, Sampling
from nemo_rl.generation.replicas import Replicas
from nemo_rl.generation.routing import Router
from nemo_rl.training.interface import UnmergedWeights, Weights


@dataclass(frozen=True)
class EngineTraits:
    """What the driver must know of an engine.

    Attributes:
        vocabulary: how many token ids the model has.
        replica_size: the adjacent workers that make one copy of the model.
        max_length: the most tokens in a sample, if the engine has a limit.
        takes_turns: whether it shares devices with a trainer that must make room for it.
        interruptible: whether workers return at short intervals, to take other threads' requests and weights.
        takes_adapters: whether it keeps a LoRA trainer's base as it is stored, so that a refit is the adapter alone.
        reads_in_place: whether it generates from the trainer's own model, if the whole of that is in this process.
    """

    vocabulary: int
    replica_size: int = 1
    max_length: int | None = None
    takes_turns: bool = False
    interruptible: bool = False
    takes_images: bool = False
    takes_adapters: bool = False
    reads_in_place: bool = False


@dataclass(frozen=True)
class _Pending:
    """An open request. `share` has all the requests of its call that went to its replica."""

    replica: int
    request: Request
    future: Future[list[Completion]]
    share: list[QueuedRequest]


class WorkerGenerator:
    """Implements `Generator`. One thread at a time drives the workers for all requests.

    That is a caller who waits in `generate`, so Ctrl-C, debuggers and profilers see the engine's work. `submit` has no
    such caller, and starts a thread that lasts while requests are open.
    """

    def __init__(self, workers: WorkerGroup, remote: Remote, traits: EngineTraits, max_restarts: int = 0) -> None:
        self._group, self._remote, self._traits = workers, remote, traits
        self._turn, self._next_in_line = threading.Lock(), threading.Lock()  # for calls to the workers
        self._news = threading.Condition()  # guards the next six
        self._driver: threading.Thread | None = None
        self._has_thread = False
        self._interruptible = traits.interruptible
        self._unsent: list[list[QueuedRequest]] = [[] for _ in range(workers.size // traits.replica_size)]
        self._open: dict[int, _Pending] = {}
        self._router = Router(len(self._unsent))
        self._replicas = Replicas(remote, len(self._unsent), traits.replica_size, max_restarts)
        self._numbers = itertools.count()
        self._weights: Weights | None = None  # the last that were loaded, from which a replacement is refitted
        self._repeats = False  # whether a replacement may still be working on requests that have been answered
        self._loaded = False
        self._sizes: Sizes | None = None
        self._base: object = None  # the identity of the LoRA base that the engine has

    def load_weights(self, weights: Weights) -> None:
        with self._taking_turns():
            self._loaded, self._weights, base = False, weights, self._base
            self._forget_prefixes()
            self._replicas.mend(self._make_room, self._refill, then=lambda: self._send(weights, base))
            self._loaded = True

    def _send(self, weights: Weights, base: object) -> None:
        """Refit the engine, which has the LoRA base whose identity is `base`."""
        self._base = None
        if weights.model is not None and self._traits.reads_in_place and self._remote.local is not None:
            self._remote.call("read_in_place", weights.model)
        elif self._traits.takes_adapters and (unmerged := getattr(weights, "unmerged", lambda: None)()):
            self._refit_adapter(unmerged, has_base=base is unmerged.identity)
        else:
            self._refit(weights)
        if self._group.device_type != "cpu":  # asked now, so that a checkpoint never depends on the engine
            self._sizes = self._remote.call("sizes")[0]

    def _make_room(self) -> None:
        if self._weights and self._traits.takes_turns:
            self._weights.offload(keep_weights=False)  # an engine sizes its cache by what is free

    def _refill(self, new: Collection[int]) -> None:
        """Give new replicas the sizes, weights and requests of the lost ones.

        The answered requests of an open call are sent too, so that the others are batched, and round, as they were.
        """
        assert self._weights
        if self._sizes:
            self._remote.call("reuse_sizes", self._sizes)
        self._send(self._weights, base=None)
        with self._news:
            for replica in new:
                shares = {own.share[0].call: own.share for own in self._open.values() if own.replica == replica}
                self._unsent[replica] = list(itertools.chain(*shares.values()))
        self._repeats = True

    def _refit(self, weights: Weights) -> None:
        """Send the weights bucket by bucket. On a shared device, the trainer's leave before the KV cache returns."""
        if self._traits.takes_turns:
            weights.offload(keep_weights=True)
        self._remote.call("begin_refit")
        if source := getattr(weights, "source", None):
            self._receive(source(self._group))
        else:
            for bucket in weights.buckets(self._group):
                self._remote.call("load_bucket", bucket)
        if self._traits.takes_turns:
            weights.offload(keep_weights=False)
        self._remote.call("end_refit")

    def _refit_adapter(self, weights: UnmergedWeights, has_base: bool) -> None:
        """Send the adapter. The base goes with the first one, unless the engine can read the trainer's own tensors."""
        shared = weights.shared if self._remote.local else None
        if not has_base:
            self._remote.call("build_adapted", weights.config, weights.storage, shared)
        self._remote.call("begin_adapter_refit", sends_base := not (has_base or shared))
        for kind in ("base", "adapter") if sends_base else ("adapter",):
            self._receive(weights.source(self._group, kind))
        self._remote.call("end_refit")
        self._base = weights.identity

    def _receive(self, source: transfer.Supply) -> None:
        transfer.run(source, self._group, lambda planned: self._remote.call("receive", planned))

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Completion]]:
        with self._news:
            self._interruptible = True
            (future,) = self._enter([request], sampling)
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._drive_while_open, name="nemo_rl generator", daemon=True).start()
        return future

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_result: OnResult | None = None
    ) -> list[list[Completion]]:
        futures, settled = self._enter(requests, sampling), []

        def settle(index: int, future: Future[list[Completion]]) -> None:
            try:
                if on_result and not future.exception():
                    on_result(index, future.result())
            finally:
                settled.append(index)

        for index, future in enumerate(futures):
            future.add_done_callback(partial(settle, index))
        self._drive_until(lambda: len(settled) == len(futures))
        return [future.result() for future in futures]

    def _drive_while_open(self) -> None:
        while True:
            self._drive_until(lambda: not self._open)
            with self._news:
                if not self._open:
                    self._has_thread = False
                    self._news.notify_all()
                    return

    def _drive_until(self, answered: Callable[[], bool]) -> None:
        """Drive the workers until `answered`, or wait while another thread does. If callers took turns at driving, each
        would have to wait for all the others before it could add a request or return."""
        with self._news:
            # The driver itself comes here again when a future's callback calls `generate`.
            self._news.wait_for(lambda: answered() or self._driver in (None, threading.current_thread()))
            if answered():
                return
            previous, self._driver = self._driver, threading.current_thread()
        try:
            while not answered():
                self._advance()
        finally:
            with self._news:
                self._driver = previous
                self._news.notify_all()

    def sleep(self) -> bool:
        with self._taking_turns():
            if self._open:
                raise RunError("the engine cannot sleep while requests are under way; wait for their results first")
            loaded, self._loaded = self._loaded, False
            self._forget_prefixes()
            if self._repeats:
                self._replicas.call("advance", [([], True)] * len(self._unsent))
                self._repeats = False
            self._loaded = not any(self._replicas.call("sleep")) and loaded
            return not self._loaded

    def save(self, folder: Path) -> None:
        if self._sizes:
            self._sizes.write(folder)

    def load(self, folder: Path) -> None:
        if sizes := Sizes.read(folder):
            self._remote.call("reuse_sizes", sizes)
            self._sizes = sizes

    def close(self) -> None:
        self._loaded, self._replicas.closed = False, True
        if self._remote.local is not None:  # other workers' engines end with their group
            with self._news:  # the thread of `submit` may be in the engine, and fails the open requests when it is back
                self._news.wait_for(lambda: not self._has_thread, timeout=10)
            self._remote.call("close")

    def _forget_prefixes(self) -> None:
        with self._news:
            self._router.forget()

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        """Hold the right to call the workers. With one lock alone, the driving thread would take it again at once."""
        with self._next_in_line:
            self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    def _enter(self, requests: Sequence[Request], sampling: Sampling) -> list[Future[list[Completion]]]:
        requests = [self._checked(request) for request in requests]
        futures: list[Future[list[Completion]]] = [Future() for _ in requests]
        with self._news:
            call, shares = next(self._numbers), defaultdict[int, list[QueuedRequest]](list)
            for request, future, replica in zip(requests, futures, self._router.route(requests), strict=True):
                future.set_running_or_notify_cancel()  # from here on it cannot be cancelled
                if request.seeds:
                    queued = QueuedRequest(next(self._numbers), call, request, sampling)
                    self._open[queued.number] = _Pending(replica, request, future, shares[replica])
                    shares[replica].append(queued)
                    self._unsent[replica].append(queued)
                else:
                    self._router.release(replica, request)
                    future.set_result([])
        return futures

    def _advance(self) -> None:
        """Send the new requests, let the workers work, and settle the futures of those that are complete."""
        results, lost = {}, {}
        try:
            with self._taking_turns():
                if not self._loaded:
                    raise RunError("the engine has no weights; `load_weights` must succeed before `generate`")
                self._replicas.mend(self._make_room, self._refill)
                with self._news:
                    unsent, self._unsent = self._unsent, [[] for _ in self._unsent]
                shares = [(own, not self._interruptible) for own in unsent]
                with progress.listening(self._settle):
                    for finished in self._replicas.call("advance", shares):
                        results |= finished
        except BaseException as error:  # every caller's requests are lost with it
            with self._news:
                lost, self._open, self._unsent = self._open, {}, [[] for _ in self._unsent]
                self._router = Router(len(self._unsent))
            for pending in lost.values():
                pending.future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        if results or lost:
            self._settle(results)

    def _settle(self, results: dict[int, Any]) -> None:
        for number, result in results.items():
            with self._news:
                if pending := self._open.pop(number, None):
                    self._router.release(pending.replica, pending.request)
            if pending:
                future = pending.future
                future.set_exception(result) if isinstance(result, UserError) else future.set_result(result)
        with self._news:
            self._news.notify_all()

    def _checked(self, request: Request) -> Request:
        """Refuse a request that no engine can serve, and cut its `max_new_tokens` to this engine's length limit."""
        vocabulary, limit, room = self._traits.vocabulary, self._traits.max_length, request.max_new_tokens
        if request.images and not self._traits.takes_images:
            raise UserError("a prompt has images, but the engine was built for text; set is_vlm=true")
        if request.drawn and len(request.drawn) != len(request.seeds):  # its group would never be complete
            raise UserError(
                f"a request has {len(request.seeds)} seeds and {len(request.drawn)} samples in `drawn`; "
                "give it the whole result of the earlier request"
            )
        if not len(request.prompt):
            raise UserError("a prompt has no tokens, so there is nothing to continue; check the data and its template")
        if (room := min(room, limit - len(request.prompt)) if limit else room) < 1:
            raise PromptTooLong(
                f"a prompt of {len(request.prompt)} tokens leaves no room to generate; "
                "raise max_total_sequence_length, and the engine's own limit if the recipe sets one"
            )
        try:
            prompt = array("I", request.prompt)  # the driver's only pass over the tokens in Python; the rest are copies
            unknown = largest if (largest := np.asarray(prompt).max()) >= vocabulary else None
        except OverflowError:
            prompt, unknown = (), next(token for token in request.prompt if not 0 <= token < vocabulary)
        if unknown is not None:
            raise UserError(
                f"a prompt has the token id {unknown}, but the model's ids are 0 to {vocabulary - 1}; "
                "set tokenizer.name to the model's own tokenizer"
            )
        return replace(request, prompt=prompt, max_new_tokens=room)
