"""A Ray actor on the driver's node that takes CPU work off the driver. It runs many calls at once, each on a thread."""

import asyncio
import logging
import os
import queue
from collections.abc import Callable
from concurrent import futures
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
    """Implements `CPUWorker`. The actor has the driver's folder, import path and environment variables."""

    def __init__(self, name: str, hang_timeout_s: float) -> None:
        self._name, self._timeout = name, hang_timeout_s
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(CPUWorkerActor)
        self._actor = actor.options(num_cpus=0, scheduling_strategy=here, enable_task_events=False).remote()
        self._actor.adopt.remote(DriverContext.here(), dict(os.environ))

    def create(self, factory: Callable[..., Any], *args: Any) -> None:
        self.call("", factory, *args)

    def call(self, method: str, *args: Any) -> Any:
        answer = self._actor.run.remote(method, serialization.pack(args)).future()
        try:
            while not futures.wait([answer], self._timeout).done:  # scorers have deadlines, if the process still runs
                ray.get(self._actor.ping.remote(), timeout=self._timeout)
            outcome, logs = answer.result()
        except TimeoutError:
            raise WorkerError(
                f"{self._name} has not answered for {self._timeout:g} s (cluster.hang_timeout_s)"
            ) from None
        except RayError as error:
            raise WorkerError(f"{self._name} died: {cause_of(error)}") from None
        for name, level, message in logs:
            logging.getLogger(name).log(level, "%s", message)
        if not isinstance(outcome, WorkerFailure):
            return serialization.unpack(outcome)
        if outcome.original:
            raise serialization.unpack(outcome.original)
        raise WorkerError(f"{self._name} failed: {outcome.summary}\n\n{outcome.traceback}")

    def close(self) -> None:
        ray.kill(self._actor)


class CPUWorkerActor:
    """Holds one object. What leaves here as text is redacted, since the driver does not know a judge's key."""

    def __init__(self) -> None:
        self._object: Any = None
        self._threads = futures.ThreadPoolExecutor(_THREADS, "nemo_rl call")
        self._logs: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("nemo_rl").addHandler(QueueHandler(self._logs))

    async def adopt(self, context: DriverContext, variables: dict[str, str]) -> None:
        for name in [name for name in os.environ if not name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(variables)
        context.adopt()

    async def ping(self) -> None: ...

    async def run(self, method: str, args: serialization.Payload) -> tuple[Any, list[tuple[str, int, str]]]:
        outcome = await asyncio.wrap_future(self._threads.submit(self._run, method, args))
        records = [self._logs.get() for _ in range(self._logs.qsize())]
        return outcome, [(record.name, record.levelno, redact(record.msg)) for record in records]

    def _create(self, factory: Callable[..., Any], *args: Any) -> None:
        silence_libraries()
        self._object = factory(*args)

    def _run(self, method: str, args: serialization.Payload) -> serialization.Payload | WorkerFailure:
        try:
            function = getattr(self._object, method) if method else self._create
            return serialization.pack(function(*serialization.unpack(args)))
        except (UserError, RunError) as error:
            return failure_of((UserError if isinstance(error, UserError) else RunError)(redact(str(error))))
        except BaseException as error:
            failure = failure_of(error)
            return WorkerFailure(redact(failure.summary), redact(failure.traceback), None, False)
