"""A generation worker that hosts an engine: it stages weights for it, and decides where each sample ends."""

import contextlib
import hashlib
import itertools
import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.batch import Image
from nemo_rl.cluster import devices, progress, transfer
from nemo_rl.cluster.interface import Rank, WorkerError
from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import Venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.engine import Job, Launch, Output, Picture
from nemo_rl.generation.hosted.plan import Plan
from nemo_rl.generation.hosted.process import EngineProcess
from nemo_rl.generation.hosted.staging import Stage, Staged
from nemo_rl.generation.interface import NOT_FINITE, Completion, Ticket
from nemo_rl.generation.ledger import Ledger
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import files
from nemo_rl.models.loading import compute_dtype, load_config, model_folder, skeleton

_job_ids = itertools.count()


@dataclass(frozen=True)
class Hosting:
    """What every worker is told. With `recompute`, samples under way are read again after a refit."""

    plan: Plan
    venv: Venv | None
    policy: PolicyConfig
    config: PreTrainedConfig
    cluster: ClusterConfig
    max_length: int
    sleeps: bool
    recompute: bool


@dataclass
class _Sample:
    ticket: Ticket
    index: int
    pictures: tuple[Picture, ...]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class HostWorker:
    def __init__(self, rank: Rank, hosting: Hosting, stop: StopRule) -> None:
        self._rank, self._hosting, self._stop = rank, hosting, stop
        self._place = rank.index % hosting.plan.size
        self._model = skeleton(hosting.config)
        self._limit = ("cluster.hang_timeout_s", hosting.cluster.hang_timeout_s)
        self._process = self._start()
        self._commands = self._place == 0 or hosting.plan.processes == "worker"
        self._stage: Stage | None = None
        self._version = 0
        self._running: dict[int, _Sample] = {}
        self._waiting: list[_Sample] = []
        self._aborted: list[int] = []
        self._groups: dict[int, dict[int, Completion]] = {}

    def _start(self) -> EngineProcess | None:
        hosting, plan, rank = self._hosting, self._hosting.plan, self._rank
        with socket.create_server((rank.address, 0)) as listener:
            port = listener.getsockname()[1]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = rank.device.index
        gpu = "" if index is None else visible.split(",")[index] if visible else str(index)
        seats = self._from_replica((rank.address, port, socket.gethostname(), gpu))
        neighbours = [place for place, seat in enumerate(seats) if seat[::2] == seats[self._place][::2]]
        if plan.processes == "node" and self._place != neighbours[0]:
            return None
        folder = model_folder(hosting.policy.model_name, weights=plan.options.get("load_format") == "auto")
        launch = Launch(
            folder=str(folder.absolute()),
            overrides=_overrides(hosting),
            dtype=str(compute_dtype(plan.precision or hosting.policy.precision, rank.device)).removeprefix("torch."),
            device=rank.device.type,
            max_length=hosting.max_length,
            sleeps=hosting.sleeps,
            options=plan.options,
            patience_s=self._limit[1],
            rank=self._place,
            local_rank=neighbours.index(self._place),
            nodes=plan.size // len(neighbours),
            rendezvous=f"{seats[0][0]}:{seats[0][1]}",
        )
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(filter(None, (seats[place][3] for place in neighbours))),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "VLLM_HOST_IP": rank.address,
            "SGLANG_HOST_IP": rank.address,
            "DO_NOT_TRACK": "1",
        }
        return start_engine(hosting, launch, variables | plan.variables)

    def _from_replica(self, value: Any) -> list[Any]:
        size, first = self._hosting.plan.size, self._rank.index - self._place
        if size == 1:
            return [value]
        values: list[Any] = [None] * self._rank.world_size
        dist.all_gather_object(values, value)
        return values[first : first + size]

    def _call(self, method: str, *args: Any) -> Any:
        if self._process and self._commands:
            return self._process.call(method, *args, limit=self._limit)

    def begin_refit(self) -> None:
        self._ledger = Ledger(files.stored_tensors(self._model))
        if self._hosting.recompute:
            self._waiting += self._running.values()
            self._abort_all()
        self._call("begin_refit")

    def load_bucket(self, bucket: transfer.Bucket | Mapping[str, Tensor]) -> None:
        tensors = transfer.receive(bucket, self._rank)
        self._ledger.enter(tensors)
        self._clear_stage()
        self._stage = Stage(files.as_stored(self._model, dict(tensors)), self._rank.device)
        self._call("load", Staged(self._from_replica(self._stage.slot)))
        progress.tick()

    def end_refit(self) -> None:
        self._clear_stage()
        self._ledger.close()
        devices.release_cache(self._rank.device)
        self._call("end_refit")
        self._version += 1

    def _clear_stage(self) -> None:
        """An engine may answer before its later pipeline stages have read the bucket."""
        deadline = time.monotonic() + self._limit[1] / 2
        while self._stage and not self._stage.taken:
            if time.monotonic() > deadline or self._hosting.plan.size == 1:
                raise WorkerError(f"rank {self._place} of {self._hosting.plan.title} did not read its weights")
            time.sleep(0.001)
        if self._stage:
            self._stage.close()
        self._stage = None

    def sleep(self) -> bool:
        if self._hosting.sleeps:
            self._call("sleep")
        return self._hosting.sleeps

    def close(self) -> None:
        if self._process:
            self._process.close()

    def advance(self, tickets: Sequence[Ticket], to_the_end: bool) -> dict[int, list[Completion]]:
        """Take new requests, work for a moment or until none is left, and return those that are complete."""
        finished: dict[int, list[Completion]] = {}
        if not self._commands:
            return finished
        for ticket in tickets:
            pictures = tuple(map(_picture, ticket.request.images))
            self._waiting += [_Sample(ticket, index, pictures) for index in range(len(ticket.request.seeds))]
        try:
            while self._waiting or self._running:
                jobs, self._waiting = [self._job(sample) for sample in self._waiting], []
                for output in self._call("advance", jobs, self._take_aborted()):
                    finished |= self._hear(output)
                progress.tick()
                if not to_the_end:
                    break
        except Exception:
            self._waiting, self._groups = [], {}
            with contextlib.suppress(WorkerError):
                self._abort_all()
            raise
        if self._aborted and not self._running:  # no later call may come to carry them
            self._abort_all()
        return finished

    def _abort_all(self) -> None:
        aborted, self._running = [*self._take_aborted(), *self._running], {}
        self._call("advance", [], aborted)

    def _take_aborted(self) -> list[int]:
        aborted, self._aborted = self._aborted, []
        return aborted

    def _job(self, sample: _Sample) -> Job:
        request, sampling, stop = sample.ticket.request, sample.ticket.sampling, self._stop
        if not sampling.temperature:
            sampling = replace(sampling, top_k=None, top_p=1.0)
        if (sampling.top_k or sampling.top_p < 1) and not self._hosting.plan.filters:
            raise UserError(f"{self._hosting.plan.title} reports log-probs before top-k and top-p; use neither")
        if sampling.temperature not in (0, 1) and not self._hosting.plan.tempers:
            raise UserError(f"{self._hosting.plan.title} reports log-probs before temperature; use 0 or 1")
        self._running[number := next(_job_ids)] = sample
        ignore_eos = self._hosting.policy.generation.ignore_eos
        return Job(
            id=number,
            prompt=[*request.prompt, *sample.token_ids],
            seed=int(request.seeds[sample.index]) % 2**64 * 0x9E3779B97F4A7C15 % (2**63 - 25),  # a prime
            max_new_tokens=request.max_new_tokens - len(sample.token_ids),
            sampling=sampling,
            stop_token_ids=sorted(stop.token_ids),
            ignore_eos=ignore_eos,
            stream=bool(stop.strings or self._hosting.recompute or (ignore_eos and stop.token_ids)),
            version=self._version,
            pictures=sample.pictures,
            banned=stop.banned,
        )

    def _hear(self, output: Output) -> dict[int, list[Completion]]:
        if (sample := self._running.get(output.id)) is None:
            return {}
        request = sample.ticket.request
        for token, logprob in zip(output.token_ids, output.logprobs, strict=True):
            if not math.isfinite(logprob):
                raise RunError(NOT_FINITE)
            sample.token_ids.append(token)
            sample.logprobs.append(logprob)
            if (stops := self._stop.ends(sample.token_ids)) or len(sample.token_ids) == request.max_new_tokens:
                break
        else:
            if output.done:
                raise RunError(
                    f"{self._hosting.plan.title} gave up on a sample after {len(sample.token_ids)} of "
                    f"{request.max_new_tokens} tokens; give it more memory, or lower policy.max_total_sequence_length"
                )
            return {}
        del self._running[output.id]
        self._aborted += [] if output.done else [output.id]
        number = sample.ticket.number
        group = self._groups.setdefault(number, {})
        group[sample.index] = Completion(sample.token_ids, sample.logprobs, "stop" if stops else "length")
        if len(group) < len(request.seeds):
            return {}
        return {number: [completion for _, completion in sorted(self._groups.pop(number).items())]}


def _picture(image: Image) -> Picture:
    pixels = {name: values.numpy() for name, values in image.pixels().items()}
    return Picture(hashlib.sha256(image.file).hexdigest(), image.places, pixels)


def start_engine(hosting: Hosting, launch: Launch, variables: dict[str, str]) -> EngineProcess:
    plan = hosting.plan
    process = EngineProcess(plan.title, ensure(hosting.venv) if hosting.venv else None, variables)
    limit = ("cluster.load_timeout_s", hosting.cluster.load_timeout_s)
    process.call("start", plan.engine, launch, plan.processes == "worker", limit=limit)
    return process


def _overrides(hosting: Hosting) -> dict[str, Any]:
    if not hosting.policy.hf_config_overrides:
        return {}
    stored = load_config(hosting.policy.model_copy(update={"hf_config_overrides": {}})).to_dict()
    return {name: value for name, value in hosting.config.to_dict().items() if value != stored.get(name)}
