"""A worker group of Ray actors, and handles to the objects that live on them."""

import contextlib
import itertools
import logging
import os
import queue
import socket
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.cluster import devices, network
from nemo_rl.cluster.actors import serialization
from nemo_rl.cluster.actors.actor import WorkerActor
from nemo_rl.cluster.actors.driver_context import DriverContext
from nemo_rl.cluster.actors.host import RankAssignment, WorkerInfo
from nemo_rl.cluster.actors.reservation import CPU_PER_WORKER
from nemo_rl.cluster.actors.supervisor import Supervisor
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.placement import Placement
from nemo_rl.cluster.venvs.build import BUILD_TIMEOUT_S, Interpreter, ensure
from nemo_rl.cluster.venvs.catalogue import Venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)


class RayRemote:
    """A `Remote` for one object on each Ray worker. The objects are freed when this handle is dropped."""

    local = None

    def __init__(self, group: "RayGroup", key: int, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._group, self._key, self._made_by = group, key, (factory, args)

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._group.run("call", method, [(self._key, method, args)])

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.scatter_to_survivors(method, args, together=0)

    def scatter_to_survivors(self, method: str, args: Sequence[tuple[Any, ...]], together: int) -> list[Any]:
        if len(args) != self._group.size:
            raise ValueError(f"{len(args)} sets of arguments for {self._group.size} ranks")
        return self._group.run("call", method, [(self._key, method, own) for own in args], together)

    def replace_lost(self) -> None:
        self._group.replace_lost(self._key, *self._made_by)


class RayGroup:
    """A `WorkerGroup` of Ray actors. Calls from several threads take turns, so all ranks see the same order."""

    def __init__(
        self, name: str, bundles: list[int], reserved: Any, device_type: str, config: ClusterConfig, venv: Venv | None
    ) -> None:
        """Start one actor for each entry of `bundles`, which is that rank's bundle in the placement group `reserved`.

        The actors run in the environment `venv`, or in the driver's if it is None.
        """
        self.store: tuple[str, int] | None = None
        self.size = len(bundles)
        self.device_type = device_type
        self._bundles = bundles
        self._load_limit = ("cluster.load_timeout_s", config.load_timeout_s)
        self._hang_limit = ("cluster.hang_timeout_s", config.hang_timeout_s)
        self._placement_limit = ("cluster.placement_timeout_s", config.placement_timeout_s)
        actor: Any = ray.remote(WorkerActor)
        environments = _runtime_envs(venv, sorted(set(bundles)), reserved) if venv else {}
        kind = devices.ray_resource(device_type)
        self._actor_classes = [
            actor.options(
                enable_task_events=False,  # only a dashboard reads them, and they cost the driver time at each poll
                num_cpus=CPU_PER_WORKER,
                num_gpus=int(kind == "GPU"),
                resources={} if kind in ("CPU", "GPU") else {kind: 1},
                scheduling_strategy=PlacementGroupSchedulingStrategy(reserved, bundle),
                runtime_env=environments.get(bundle),
            )
            for bundle in bundles
        ]
        self._supervisor = Supervisor(name, [own.remote() for own in self._actor_classes])
        self._lock = threading.RLock()
        self._remotes: weakref.WeakSet[RayRemote] = weakref.WeakSet()
        self._keys = itertools.count()
        self._closed = False
        # A finaliser can run anywhere, even inside a call to Ray, so it only queues the key for the cleaner thread.
        self._dropped: deque[int] = deque()
        self._wake_cleaner: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._clean_up, name="nemo_rl cleaner", daemon=True).start()

    def begin_joining(self, placement: Placement) -> None:
        """Have the workers form their process group. This does not wait, so that groups can start in parallel."""
        self._placement, self._supervisor.workers = placement, self.run("info", "start-up", [()])
        self._begin_joining()

    def _begin_joining(self) -> None:
        placement, workers = self._placement, self._supervisor.workers
        single_node = len(placement.nodes) == 1
        address = network.LOOPBACK if single_node else workers[0].address
        port = self.run("listen", "start-up", [(address,)] + [(None,)] * (self.size - 1))[0]
        self.store = address, port
        threads = os.environ.get("OMP_NUM_THREADS", "")
        assignments = [
            RankAssignment(
                rank=rank,
                world_size=self.size,
                workers_per_node=self._bundles.count(bundle),
                device_type=self.device_type,
                gpus=[gpu for info in workers if info.node_id == workers[rank].node_id for gpu in info.gpus],
                store=(address, port),
                single_node=single_node,
                workers_on_node=sum(placement.nodes[bundle]),
                threads=int(threads) if threads.isdecimal() else None,
            )
            for rank, bundle in enumerate(self._bundles)
        ]
        arguments = [serialization.pack((own,)) for own in assignments]
        self._supervisor.start("join", arguments, "start-up", self._load_limit)

    def finish_joining(self) -> None:
        """Wait until the process group has formed."""
        self._supervisor.finish()

    def create(self, factory: Callable[..., Any], *args: Any) -> RayRemote:
        key = next(self._keys)
        try:
            self.run("create", getattr(factory, "__name__", "create"), [(key, factory, args)])
        except BaseException:
            self._drop(key)  # some ranks may have created their object
            raise
        self._remotes.add(remote := RayRemote(self, key, factory, args))
        weakref.finalize(remote, self._drop, key).atexit = False
        return remote

    def replace_lost(self, key: int, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Start new actors in the lost ones' bundles, form the process group anew, and give them the object `key`."""
        with self._lock:
            supervisor = self._supervisor
            if self._closed or not (lost := supervisor.lost):
                return
            supervisor.lost, supervisor.broken = {}, None
            try:
                for rank in lost:
                    supervisor.actors[rank] = self._actor_classes[rank].remote()
                supervisor.start("info", [serialization.pack(())] * self.size, "start-up", self._placement_limit)
                # The bundle has the same GPUs as before, and its other workers cannot change the order that they see.
                supervisor.workers = [
                    replace(new, gpus=old.gpus) if new.node_id == old.node_id else new
                    for old, new in zip(supervisor.workers, supervisor.finish(), strict=True)
                ]
                self._begin_joining()
                self.finish_joining()
                self.run("create", getattr(factory, "__name__", "create"), [(key, factory, args)])
            except BaseException as error:  # the new workers are only half made
                supervisor.lost = dict.fromkeys(lost, str(error)) | supervisor.lost
                supervisor.broken = supervisor.broken or WorkerError(str(error))
                raise

    def run(self, method: str, what: str, args: Sequence[tuple[Any, ...]], together: int = 0) -> list[Any]:
        """Run a method of `WorkerHost` on every rank. `args` has one tuple for each rank, or a single one for all.

        With `together`, it is run as `Remote.scatter_to_survivors` says.
        """
        # Ranks with the same arguments, such as those of one data-parallel replica, share one copy of them.
        keys = [tuple(map(id, own)) for own in args] * (self.size if len(args) == 1 else 1)
        packed: dict[Any, Any] = {
            key: serialization.pack(own) for key, own in dict(zip(keys, args, strict=False)).items()
        }
        with self._lock:
            survives = together and len(self._remotes) == 1
            if not (survives and self._supervisor.lost):
                self._release()
            if any(payload.refs for payload in packed.values()):
                packed = dict(zip(packed, serialization.with_one_table(list(packed.values())), strict=True))
            shared = (key for key, ranks in Counter(keys).items() if ranks > 1)
            packed |= {key: ray.put(packed[key]) for key in shared if packed[key].buffers}
            payloads = [packed[key] for key in keys]
            limit = self._hang_limit if method == "call" else self._load_limit
            if survives:
                end = partial(self._end_lost, together)
                return self._supervisor.run_on_survivors(method, payloads, f"`{what}`", limit, end)
            self._supervisor.start(method, payloads, f"`{what}`", limit)
            return self._supervisor.finish()

    def reserved(self) -> contextlib.AbstractContextManager[Any]:
        return self._lock

    def interrupt(self, function: Callable[[], None]) -> None:
        payload = serialization.pack(function)
        for actor in self._supervisor.actors if not self._closed else ():
            actor.interrupt.remote(payload)

    def close(self) -> None:
        """End the workers at once, whatever they are doing."""
        self._closed = True
        self._supervisor.broken = RunError(f"The {self._supervisor.name} workers have been shut down")
        self._wake_cleaner.put(None)
        with self._lock:
            self._kill(range(self.size))

    def _end_lost(self, together: int) -> None:
        """Kill the lost workers, and with each the others of its `together` adjacent ones."""
        lost = self._supervisor.lost
        for rank, cause in list(lost.items()):
            for peer in range(first := rank - rank % together, first + together):
                lost.setdefault(peer, cause)
        self._kill(lost)

    def _kill(self, ranks: Iterable[int]) -> None:
        workers, local = self._supervisor.workers, []
        for rank in ranks:
            local += _processes(workers[rank]) if workers else []
            ray.kill(self._supervisor.actors[rank])
        # Ray gives a suspended worker some seconds, and does not wait for any to go and free its memory.
        for process in local:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(local, timeout=5)

    def _drop(self, key: int) -> None:
        self._dropped.append(key)
        self._wake_cleaner.put(None)

    def _release(self) -> None:
        """Free the objects whose handles have been dropped. The caller holds the lock."""
        if self._closed:
            raise RunError(f"The {self._supervisor.name} workers have been shut down")
        if keys := [self._dropped.popleft() for _ in range(len(self._dropped))]:
            self._supervisor.start("release", [serialization.pack((keys,))] * self.size, "clean-up", self._hang_limit)
            self._supervisor.finish()

    def _clean_up(self) -> None:
        while not self._closed:
            self._wake_cleaner.get()
            with self._lock, contextlib.suppress(RunError):  # a broken group says so again at the next call
                self._release()


def _runtime_envs(venv: Venv, bundles: list[int], reserved: Any) -> dict[int, dict[str, Any]]:
    """Build the environment on each bundle's node, and return Ray's `runtime_env` for each bundle."""
    found = [ensure(venv)] * len(bundles)  # on the driver's node first, where the user sees the progress
    if len(ray.nodes()) > 1:
        logger.info("Making sure that %d nodes have the `%s` environment", len(bundles), venv.name)
        task: Any = ray.remote(_ensure_on_node)
        places = [PlacementGroupSchedulingStrategy(reserved, bundle) for bundle in bundles]
        builds = [task.options(num_cpus=0, scheduling_strategy=at).remote(venv, DriverContext.here()) for at in places]
        try:
            found = ray.get(builds, timeout=BUILD_TIMEOUT_S)
        except RayError as error:
            raise RunError(f"On another node, {getattr(error, 'cause', error)}") from error
    return {
        at: {"py_executable": own.python, "env_vars": own.variables} for at, own in zip(bundles, found, strict=True)
    }


def _ensure_on_node(venv: Venv, context: DriverContext) -> Interpreter:
    context.adopt()
    return ensure(venv)


def _processes(info: WorkerInfo) -> list[psutil.Process]:
    """A worker's process and its descendants, or nothing if it is dead or on another machine."""
    with contextlib.suppress(psutil.Error):
        if info.hostname == socket.gethostname():
            process = psutil.Process(info.pid)
            if abs(process.create_time() - info.started) < 0.005:  # else the pid has been given to another
                return [process, *process.children(recursive=True)]
    return []
