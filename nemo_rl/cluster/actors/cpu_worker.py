"""A Ray actor on the driver's node that takes CPU work off the driver. It runs many calls at once, each on a thread."""

import asyncio
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from logging.handlers import QueueHandler
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.cluster.actors import serialization
from nemo_rl.cluster.actors.actor import WorkerFailure, failure_of
from nemo_rl.cluster.actors.driver_context import DriverContext
from nemo_rl.cluster.actors.supervisor import cause_of
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.quiet import silence_libraries
from nemo_rl.errors import RunError, UserError
from nemo_rl.redaction import redact

_THREADS = 512


class RayCPUWorker:
    """Implements `CPUWorker`. The actor has the driver's folder, import path and environment variables.

    What it or its child processes print is printed by the driver, when a call returns.
    """

    def __init__(self, name: str, hang_timeout_s: float) -> None:
        self._name, self._timeout = name, hang_timeout_s
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(CPUWorkerActor)
        actor = actor.options(num_cpus=0, scheduling_strategy=here, enable_task_events=False)
        self._actor = actor.remote(DriverContext.here(), dict(os.environ))
        self._closed: futures.Future[None] = futures.Future()

    def create(self, factory: Callable[..., Any], *args: Any) -> None:
        self.call("", factory, *args)

    def call(self, method: str, *args: Any) -> Any:
        self._require_open()
        answer = self._actor.run.remote(method, serialization.pack(args)).future()
        try:
            while not futures.wait([answer, self._closed], self._timeout, futures.FIRST_COMPLETED).done:
                ray.get(self._actor.ping.remote(), timeout=self._timeout)  # scorers have deadlines, if it still runs
            self._require_open()
            outcome, logs, printed = answer.result()
        except TimeoutError:
            raise WorkerError(
                f"{self._name} has not answered for {self._timeout:g} s (cluster.hang_timeout_s)"
            ) from None
        except RayError as error:
            raise WorkerError(f"{self._name} died: {cause_of(error)}") from None
        for descriptor, text in printed:
            with suppress(OSError):
                os.write(descriptor, text)
        for name, level, message in logs:
            logging.getLogger(name).log(level, "%s", message)
        if not isinstance(outcome, WorkerFailure):
            return serialization.unpack(outcome)
        if outcome.original:
            raise serialization.unpack(outcome.original)
        raise WorkerError(f"{self._name} failed: {outcome.summary}\n\n{outcome.traceback}")

    def close(self) -> None:
        self._closed.set_result(None)
        ray.kill(self._actor)

    def _require_open(self) -> None:
        """Threads may outlive the run's connection to Ray. Their calls would then never return, or start a new Ray."""
        if self._closed.done():
            raise RunError(f"{self._name} has been shut down")


class CPUWorkerActor:
    """Holds one object. Its logs and errors are redacted here, since the driver does not know a judge's key."""

    def __init__(self, context: DriverContext, variables: dict[str, str]) -> None:
        for name in [name for name in os.environ if not name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(variables, RAY_WARN_BLOCKING_GET_INSIDE_ASYNC="0")  # calls block their threads, not the loop
        context.adopt()
        silence_libraries()
        self._object: Any = None
        self._threads = futures.ThreadPoolExecutor(_THREADS, "nemo_rl call")
        self._logs: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("nemo_rl").addHandler(QueueHandler(self._logs))
        self._printed: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        for descriptor in (1, 2):
            reader, writer = os.pipe()
            os.dup2(writer, descriptor)
            threading.Thread(target=self._listen, args=(reader, descriptor), daemon=True).start()

    def _listen(self, reader: int, descriptor: int) -> None:
        while text := os.read(reader, 1 << 16):
            self._printed.put((descriptor, text))

    async def ping(self) -> None: ...

    async def run(self, method: str, args: serialization.Payload) -> tuple[Any, list[Any], list[tuple[int, bytes]]]:
        outcome = await asyncio.wrap_future(self._threads.submit(self._run, method, args))
        records = [self._logs.get() for _ in range(self._logs.qsize())]
        logs = [(record.name, record.levelno, redact(record.msg)) for record in records]
        return outcome, logs, [self._printed.get() for _ in range(self._printed.qsize())]

    def _create(self, factory: Callable[..., Any], *args: Any) -> None:
        self._object = factory(*args)

    def _run(self, method: str, args: serialization.Payload) -> serialization.Payload | WorkerFailure:
        try:
            function = getattr(self._object, method) if method else self._create
            return serialization.pack(function(*serialization.unpack(args)))
        except (UserError, RunError) as error:
            kind = next(kind for kind in (UserError, WorkerError, RunError) if isinstance(error, kind))
            return failure_of(kind(redact(str(error))))
        except BaseException as error:
            failure = failure_of(error)
            return WorkerFailure(redact(failure.summary), redact(failure.traceback), None, False)
