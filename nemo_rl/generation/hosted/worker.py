"""A generation worker that runs its engine in a subprocess, and hands it new weights through shared memory."""

import contextlib
import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.batch import Image
from nemo_rl.cluster import devices, transfer
from nemo_rl.cluster.interface import Lost, Rank, WorkerError
from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import Venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Job, Launch, Output, Picture
from nemo_rl.generation.hosted.names import PublishedNames
from nemo_rl.generation.hosted.plan import EnginePlan
from nemo_rl.generation.hosted.process import EngineProcess
from nemo_rl.generation.hosted.staging import BufferRef, Staged, StagingBuffer
from nemo_rl.generation.interface import QueuedRequest
from nemo_rl.generation.stopping import StopRule
from nemo_rl.generation.worker import GenerationWorker, PartialCompletion, Results
from nemo_rl.models import quantization
from nemo_rl.models.download import COMPANIONS
from nemo_rl.models.loading import compute_dtype, load_config
from nemo_rl.models.source import source_of


@dataclass(frozen=True)
class HostingConfig:
    """What every generation worker needs in order to start its engine.

    Attributes:
        venv: the engine's environment, or None for the driver's.
        max_length: the most tokens in a sample, prompt included.
        sleeps: whether the engine gives up its device memory while the policy trains.
        recompute: whether unfinished samples are prefilled again after a refit, instead of keeping their KV cache.
    """

    plan: EnginePlan
    venv: Venv | None
    policy: PolicyConfig
    config: PreTrainedConfig
    cluster: ClusterConfig
    max_length: int
    sleeps: bool
    recompute: bool


class HostedEngineWorker(GenerationWorker):
    """A `GenerationWorker` that forwards its calls to an `EngineProcess`.

    A replica is the `plan.size` consecutive workers that make up one engine. Each of them stages the weights for its
    own device, but `plan.processes` decides which of them start a process and send it calls.
    """

    def __init__(self, rank: Rank, hosting: HostingConfig, stop: StopRule) -> None:
        super().__init__(rank, hosting.policy, hosting.config, stop)
        self._hosting, self.title = hosting, hosting.plan.title
        self._replica_rank = rank.index % hosting.plan.size
        self._limit = ("cluster.hang_timeout_s", hosting.cluster.hang_timeout_s)
        self._names = PublishedNames(hosting.config, self._skeleton)
        self._folder, self._stored = self._find_model()
        if hosting.venv:  # here, where a build may take `load_timeout_s`
            ensure(hosting.venv)
        self._process: EngineProcess | None = None
        self._loss: Lost | None = Lost(f"{self.title} was not started")
        self._sends_calls = self._replica_rank == 0 or hosting.plan.processes == "worker"
        self._staging: StagingBuffer | None = None

    def start(self, needed: bool) -> None:
        self._replica = _replica_group(self._hosting)  # the default process group may be a new one
        if needed:
            self.close()
            self._forget_samples()
            self._process = self._loss = None
            with self._noting_loss():
                self._process = self._start()

    def loss(self) -> Lost | None:
        return self._loss

    @contextlib.contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._loss = Lost(f"generation rank {self._rank.index} on node {socket.gethostname()}: {error}")
            raise

    def _start(self) -> EngineProcess | None:
        """Agree on addresses and GPUs with the replica's other workers, and start a process if this worker runs one."""
        hosting, plan, rank = self._hosting, self._hosting.plan, self._rank
        with socket.create_server((rank.address, 0)) as listener:
            port = listener.getsockname()[1]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = rank.device.index
        gpu = "" if index is None else visible.split(",")[index] if visible else str(index)
        peers = self._gather_in_replica((rank.address, port, socket.gethostname(), gpu))
        same_node = [member for member, peer in enumerate(peers) if peer[::2] == peers[self._replica_rank][::2]]
        if plan.processes == "node" and self._replica_rank != same_node[0]:
            return None
        launch = Launch(
            folder=str(self._folder.absolute()),
            overrides=_overrides(hosting.config, self._stored),
            dtype=str(compute_dtype(plan.precision or hosting.policy.precision, rank.device)).removeprefix("torch."),
            device=rank.device.type,
            max_length=hosting.max_length,
            sleeps=hosting.sleeps,
            options=plan.options,
            patience_s=self._limit[1],
            rank=self._replica_rank,
            local_rank=same_node.index(self._replica_rank),
            nodes=plan.size // len(same_node),
            rendezvous=f"{peers[0][0]}:{peers[0][1]}",
            trust_remote_code=hosting.policy.trust_remote_code,
        )
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(filter(None, (peers[member][3] for member in same_node))),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "VLLM_HOST_IP": rank.address,
            "SGLANG_HOST_IP": rank.address,
            "DO_NOT_TRACK": "1",
        }
        return start_engine(hosting, launch, variables | plan.variables)

    def _find_model(self) -> tuple[Path, PreTrainedConfig]:
        """Return the folder from which the engine starts, and the config that is stored there."""
        hosting, plan = self._hosting, self._hosting.plan
        # No engine reads a checkpoint or an adapter. It starts from the model under them, until the first refit.
        source = source_of(hosting.policy)
        folder = source.original().weights_folder if plan.options.get("load_format") == "auto" else source.config_folder
        stored = load_config(hosting.policy.model_copy(update={"model_name": str(folder), "hf_config_overrides": {}}))
        if quantization.formats(folder):
            folder = self._dequantized_folder(folder, stored)
        return folder, stored

    def _dequantized_folder(self, base: Path, config: PreTrainedConfig) -> Path:
        """Return a folder with no weights that describes a plain model, so that the engine builds what is refitted."""
        self._scratch = tempfile.TemporaryDirectory(prefix="nrl-")
        folder = Path(self._scratch.name)
        config.save_pretrained(folder)
        for file in base.iterdir():
            if file.name in (*COMPANIONS, "generation_config.json"):
                shutil.copyfile(file, folder / file.name)
        return folder

    def _gather_in_replica(self, value: Any) -> list[Any]:
        """Return `value` from each worker of this replica."""
        values = [value] * self._hosting.plan.size
        if self._replica:
            dist.all_gather_object(values, value, self._replica)
        return values

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Return `action()` from each worker of this replica. If one of them raises, all do, so that none waits.

        Calls may be nested. After a failure that an inner one has shared, the outer one exchanges nothing.
        """
        self._failure_is_shared, result, error = False, None, None
        try:
            result = action()
        except Exception as raised:
            if self._failure_is_shared:
                raise
            error = raised
        own = error and f"rank {self._replica_rank} of {self.title} failed in a refit: {error}"
        results, failures = zip(*self._gather_in_replica((result, own)), strict=True)
        if failure := next(filter(None, failures), None):
            self._failure_is_shared = True
            raise error or WorkerError(failure)
        return list(results)

    def _call(self, method: str, *args: Any) -> Any:
        if self._process and self._sends_calls:
            with self._noting_loss():
                return self._process.call(method, *args, limit=self._limit)

    def _begin_refit(self) -> None:
        if self._hosting.recompute:
            self._waiting += self._running.values()
            self._abort_all()
        self._names.begin()
        self._close_staging()  # of a refit that has failed
        self._call("begin_refit")

    def receive(self, planned: transfer.Transfer) -> None:
        """When a link is cut, one worker may have a bucket that another of its replica never gets."""
        self._together(partial(super().receive, planned))

    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        if all(refs := self._together(lambda: self._stage(tensors))):
            self._together(lambda: self._call("load", Staged(refs)))

    def _stage(self, tensors: Mapping[str, Tensor]) -> BufferRef | None:
        """Put the tensors where the engine's rank can read them, unless all of them wait for a later bucket."""
        self._release_staging()
        if stored := self._names.convert(tensors):
            stored = fp8.convert(stored) if (fp8 := self._hosting.plan.fp8) else stored
            self._staging = StagingBuffer(stored, self._rank.device)
            return self._staging.ref

    def _end_refit(self) -> None:
        self._release_staging()
        devices.release_cache(self._rank.device)
        self._call("end_refit")

    def _release_staging(self) -> None:
        """Free the last bucket once it has been read. An engine may answer before its later pipeline stages have."""
        deadline = time.monotonic() + self._limit[1] / 2
        while self._staging and not self._staging.was_read:
            if time.monotonic() > deadline or self._hosting.plan.size == 1:
                raise WorkerError(f"rank {self._replica_rank} of {self._hosting.plan.title} did not read its weights")
            time.sleep(0.001)
        self._close_staging()

    def _close_staging(self) -> None:
        if self._staging:
            self._staging.close()
        self._staging = None

    def sleep(self) -> bool:
        if self._hosting.sleeps:
            with contextlib.suppress(WorkerError):  # a lost engine holds no memory, and the next refit replaces it
                self._call("sleep")
        return self._hosting.sleeps

    def close(self) -> None:
        if self._process:
            self._process.close()

    def advance(self, requests: Sequence[QueuedRequest], to_the_end: bool) -> Results | Lost:
        with contextlib.suppress(WorkerError):  # which `_call` has noted
            return super().advance(requests, to_the_end) if self._sends_calls else {}
        assert self._loss
        return self._loss

    def _exchange(self, jobs: list[Job], aborted: list[int], step: bool) -> list[Output]:
        return self._call("advance", jobs, aborted)

    def _job(self, sample: PartialCompletion) -> Job:
        job, plan = super()._job(sample), self._hosting.plan
        if (job.sampling.top_k or job.sampling.top_p < 1) and not plan.filters:
            raise UserError(f"{plan.title} reports log-probs before top-k and top-p; use neither")
        if job.sampling.temperature not in (0, 1) and not plan.tempers:
            raise UserError(f"{plan.title} reports log-probs before temperature; use 0 or 1")
        # vLLM's noise starts anew with each job, so a continued sample needs another seed to get other noise.
        seed = (job.seed + job.drawn * 0xBF58476D1CE4E5B9) % 2**64 * 0x9E3779B97F4A7C15 % (2**63 - 25)  # a prime
        return replace(job, seed=seed, stream=job.stream or self._hosting.recompute)

    def _picture(self, image: Image) -> Picture:
        pixels = {name: values.numpy() for name, values in image.pixels().items()}
        return Picture(hashlib.sha256(image.file).hexdigest(), image.places, pixels)


def _replica_group(hosting: HostingConfig) -> Any:
    """A gloo group of this replica's workers, or None for one worker. A refit uses it beside the default group."""
    if hosting.plan.size == 1:
        return None
    timeout = timedelta(seconds=hosting.cluster.hang_timeout_s + hosting.cluster.load_timeout_s)
    return dist.new_subgroups(hosting.plan.size, timeout=timeout, backend="gloo")[0]


def start_engine(hosting: HostingConfig, launch: Launch, variables: dict[str, str]) -> EngineProcess:
    """Build the engine's environment if needed, start its process, and wait until the engine has been created."""
    plan = hosting.plan
    process = EngineProcess(plan.title, ensure(hosting.venv) if hosting.venv else None, variables)
    limit = ("cluster.load_timeout_s", hosting.cluster.load_timeout_s)
    process.call("start", plan.engine, launch, plan.processes == "worker", limit=limit)
    return process


def _overrides(config: PreTrainedConfig, stored: PreTrainedConfig) -> dict[str, Any]:
    """The fields in which the model's config differs from the `stored` one, as by `policy.hf_config_overrides`."""
    own, theirs = config.to_dict(), stored.to_dict()
    return {name: value for name, value in own.items() if value != theirs.get(name) and name != "_name_or_path"}
