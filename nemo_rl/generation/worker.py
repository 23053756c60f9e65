"""What a generation worker does around any `Engine`: it makes jobs, checks refits, and decides where samples end."""

import contextlib
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.batch import Image
from nemo_rl.cluster import progress, transfer
from nemo_rl.cluster.interface import Lost, Rank, WorkerError
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.engine import Job, Output, Picture
from nemo_rl.generation.interface import NOT_FINITE, Completion, QueuedRequest, StoredCompletions
from nemo_rl.generation.refit_check import RefitCheck
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import files
from nemo_rl.models.loading import skeleton

type Results = dict[int, Sequence[Completion] | UserError]
"""By the requests' numbers."""

_job_ids = itertools.count()


@dataclass
class PartialCompletion:
    """What the engine has reported so far for the seed at `index` of a queued request."""

    queued: QueuedRequest
    index: int
    pictures: tuple[Picture, ...]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class GenerationWorker(ABC):
    """A subclass says how its engine is reached. An interruptible `advance` works for at least `slice_s`."""

    title: str
    """What messages call the engine."""

    def __init__(
        self, rank: Rank, policy: PolicyConfig, config: PreTrainedConfig, stop: StopRule, slice_s: float = 0.0
    ) -> None:
        self._rank, self._config, self._stop, self._slice_s = rank, config, stop, slice_s
        self._ignore_eos, self._stop_token_ids = policy.generation.ignore_eos, sorted(stop.token_ids)
        self._version, self._stands_by = 0, False
        self._forget_samples()

    def _forget_samples(self) -> None:
        self._running: dict[int, PartialCompletion] = {}
        self._waiting: list[PartialCompletion] = []
        self._aborted: list[int] = []
        self._groups: dict[int, dict[int, Completion]] = {}

    @abstractmethod
    def _exchange(self, jobs: list[Job], aborted: list[int], step: bool) -> list[Output]:
        """Drop and add jobs. With `step`, there are jobs left, and the engine works on them for a moment."""

    @abstractmethod
    def _picture(self, image: Image) -> Picture: ...

    @abstractmethod
    def _begin_refit(self) -> None: ...

    @abstractmethod
    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        """Hand the engine some of the new weights, which have their `state_dict` names."""

    @abstractmethod
    def _end_refit(self) -> None: ...

    @abstractmethod
    def sleep(self) -> bool:
        """Make room for a trainer. Returns whether the engine has dropped its weights."""

    @abstractmethod
    def close(self) -> None: ...

    def _check(self, job: Job) -> None:  # noqa: B027
        """Raise `UserError` if the engine can never serve the job."""

    def sizes(self) -> Sizes | None:
        """The sizes that the engine has chosen for itself, if a resumed run can give them back to it."""
        return None

    def reuse_sizes(self, sizes: Sizes) -> None:  # noqa: B027
        """Take those of the run that this one resumes."""

    def start(self, needed: bool) -> None:  # noqa: B027
        """Start the engine's own process anew where that is `needed`. All workers of the group call this together."""

    def loss(self) -> Lost | None:
        """What has happened to the engine's own process, if this worker has lost it."""
        return None

    def stand_by(self, stands_by: bool) -> None:
        """While it stands by, a worker passes a refit's buckets on to others, and leaves its own engine as it is."""
        self._stands_by = stands_by

    @cached_property
    def _skeleton(self) -> Any:
        return skeleton(self._config)

    def begin_refit(self) -> None:
        if self._stands_by:
            return
        self._refit_check = RefitCheck(files.stored_tensors(self._skeleton))
        self._begin_refit()

    def receive(self, planned: transfer.Transfer) -> None:
        """Load each of a trainer's buckets as it arrives."""
        transfer.receive(planned, self._rank, self.load_bucket)

    def load_bucket(self, tensors: Mapping[str, Tensor]) -> None:
        if not self._stands_by:
            self._refit_check.enter(tensors)
            self._load(tensors)
        progress.tick()

    def end_refit(self) -> None:
        if self._stands_by:
            return
        self._refit_check.close()
        self._end_refit()
        self._version += 1

    def advance(self, requests: Sequence[QueuedRequest], to_the_end: bool) -> Results | Lost:
        """Take new requests, work for a moment or until none is left, and return those that are complete or refused.

        A call that goes `to_the_end` passes them to `progress.report` instead, as soon as it has any.
        """
        deadline = math.inf if to_the_end else time.monotonic() + self._slice_s
        try:
            finished = self._take(requests)
            while self._waiting or self._running:
                jobs = [self._job(sample) for sample in self._waiting]
                self._running |= zip((job.id for job in jobs), self._waiting, strict=True)
                self._waiting = []
                for output in self._exchange(jobs, self._take_aborted(), step=True):
                    finished |= self._hear(output)
                progress.tick()
                if to_the_end and finished:
                    progress.report(finished)
                    finished = {}
                if time.monotonic() >= deadline:
                    break
        except BaseException:
            self._waiting, self._groups = [], {}
            with contextlib.suppress(WorkerError):
                self._abort_all()
            raise
        if self._aborted and not self._running:  # no later call may come to carry them
            self._abort_all()
        return finished

    def _take(self, requests: Sequence[QueuedRequest]) -> Results:
        """Queue the requests, and return those that have nothing left to draw and the refused ones. A refused one
        takes its own call's others with it."""
        divided, refusals, results = [(queued, *self._divide(queued)) for queued in requests], {}, {}
        for queued, samples, _ in divided:
            try:
                if samples:
                    self._check(self._job(samples[-1]))
            except UserError as error:
                refusals.setdefault(queued.call, error)
        for queued, samples, ended in divided:
            if queued.call in refusals:
                results[queued.number] = refusals[queued.call]
            else:
                self._waiting += samples
                results |= self._record(queued, ended)
        return results

    def _divide(self, queued: QueuedRequest) -> tuple[list[PartialCompletion], dict[int, Completion]]:
        """Return a request's samples that have tokens left to draw, and by index those of `drawn` that have ended."""
        request, pictures = queued.request, tuple(map(self._picture, queued.request.images))
        samples, ended = [], {}
        for index, own in enumerate(request.drawn or [Completion([], [], "length")] * len(request.seeds)):
            if own.finish_reason == "stop" or len(own.token_ids) >= request.max_new_tokens:
                ended[index] = own
            else:
                samples.append(PartialCompletion(queued, index, pictures, [*own.token_ids], [*own.logprobs]))
        return samples, ended

    def _abort_all(self) -> None:
        aborted, self._running = [*self._take_aborted(), *self._running], {}
        self._exchange([], aborted, step=False)

    def _take_aborted(self) -> list[int]:
        aborted, self._aborted = self._aborted, []
        return aborted

    def _job(self, sample: PartialCompletion) -> Job:
        """A job that draws the rest of the sample."""
        request, sampling, stop = sample.queued.request, sample.queued.sampling, self._stop
        return Job(
            id=next(_job_ids),
            prompt=[*request.prompt, *sample.token_ids],
            seed=int(request.seeds[sample.index]),
            max_new_tokens=request.max_new_tokens - len(sample.token_ids),
            sampling=sampling if sampling.temperature else replace(sampling, top_k=None, top_p=1.0),
            stop_token_ids=self._stop_token_ids,
            ignore_eos=self._ignore_eos,
            stream=bool(stop.strings or (self._ignore_eos and stop.token_ids)),
            version=self._version,
            pictures=sample.pictures,
            banned=stop.banned,
            drawn=len(sample.token_ids),
        )

    def _hear(self, output: Output) -> Results:
        if (sample := self._running.get(output.id)) is None:
            return {}
        request = sample.queued.request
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
                    f"{self.title} gave up on a sample after {len(sample.token_ids)} of "
                    f"{request.max_new_tokens} tokens; give it more memory, or lower max_total_sequence_length"
                )
            return {}
        del self._running[output.id]
        self._aborted += [] if output.done else [output.id]
        completion = Completion(sample.token_ids, sample.logprobs, "stop" if stops else "length")
        return self._record(sample.queued, {sample.index: completion})

    def _record(self, queued: QueuedRequest, ended: dict[int, Completion]) -> Results:
        """Keep samples that have ended, and return their request's result if they were its last."""
        number = queued.number
        group = self._groups.setdefault(number, {})
        group |= ended
        if len(group) < len(queued.request.seeds):
            return {}
        completions = [completion for _, completion in sorted(self._groups.pop(number).items())]
        return {number: StoredCompletions(completions) if queued.request.stored else completions}
