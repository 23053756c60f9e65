"""The engine as it lives on one worker."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.cluster import devices, progress, transfer
from nemo_rl.cluster.interface import Rank
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.backends.builtin.engine import Engine
from nemo_rl.generation.backends.builtin.fallback import FallbackEngine
from nemo_rl.generation.backends.builtin.memory import token_bytes
from nemo_rl.generation.backends.builtin.replica import Replica
from nemo_rl.generation.backends.builtin.samples import Group
from nemo_rl.generation.interface import Completion, Ticket
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.loading import compute_dtype
from nemo_rl.models.quirks import only_attends

logger = logging.getLogger(__name__)

_SLICE_S = 0.5


class Worker:
    """Generates from the trainer's live model, or from a replica that is refitted. It uses no collectives."""

    def __init__(self, rank: Rank, policy: PolicyConfig, config: PreTrainedConfig, stop: StopRule) -> None:
        self._rank, self._device = rank, rank.device
        self._dtype = compute_dtype(policy.precision, rank.device)
        self._generation = policy.generation
        self._config = config
        self._stop = stop
        self._replica: Replica | None = None
        self._model: nn.Module | None = None  # None unless a whole set of weights is in place
        self._engine: tuple[nn.Module, Engine | FallbackEngine] | None = None
        self._waiting: list[Ticket] = []
        self._groups: dict[int, Group] = {}
        self._work: Iterator[None] | None = None
        if not only_attends(config):
            logger.warning(
                "`%s` has layers that the engine's KV cache cannot serve, so generation uses transformers' own "
                "cache, one prompt's samples at a time, which is slower",
                config.model_type,
            )

    def read_in_place(self, model: nn.Module) -> None:
        self._model, self._replica = model, None

    def begin_refit(self) -> None:
        self._model = None
        self._replica = self._replica or Replica(self._config, self._dtype, self._device)
        self._replica.begin_refit()

    def load_bucket(self, bucket: transfer.Bucket | Mapping[str, Tensor]) -> None:
        assert self._replica
        self._replica.load(transfer.receive(bucket, self._rank))
        progress.tick()

    def end_refit(self) -> None:
        assert self._replica
        self._replica.end_refit()
        self._model = self._replica.model

    def sleep(self) -> bool:
        devices.release_cache(self._device)  # the cache's blocks have the wrong sizes for training
        return False

    def close(self) -> None:
        self._model = self._replica = self._engine = None

    @torch.no_grad()  # not inference_mode: FSDP would keep tensors made here, and training could not use them
    def advance(self, tickets: Sequence[Ticket], to_the_end: bool) -> dict[int, list[Completion]]:
        """Take new requests, work for a moment or until none is left, and return those that are complete."""
        self._waiting += tickets
        self._groups |= {ticket.number: Group(ticket.request) for ticket in tickets}
        self._work = self._work or self._serve()
        deadline = math.inf if to_the_end else time.monotonic() + _SLICE_S
        try:
            for _ in self._work:
                if time.monotonic() > deadline:
                    break
            else:
                self._work = None
        except BaseException:
            self._waiting, self._groups, self._work = [], {}, None
            raise
        complete = [number for number, group in self._groups.items() if not group.unfinished()]
        return {number: [sample.completion() for sample in self._groups.pop(number).samples] for number in complete}

    def _serve(self) -> Iterator[None]:
        """The cache is laid out for the requests that are there at the start. Later ones wait for the next round."""
        while self._waiting:
            assert self._model
            sampling = self._waiting[0].sampling
            groups = [self._groups[ticket.number] for ticket in self._waiting if ticket.sampling == sampling]
            self._waiting = [ticket for ticket in self._waiting if ticket.sampling != sampling]
            yield from self._engine_for(self._model).complete(groups, sampling)

    def _engine_for(self, model: nn.Module) -> Engine | FallbackEngine:
        if self._engine is None or self._engine[0] is not model:
            arguments = model, self._device, self._generation.builtin_cfg, self._stop
            if only_attends(self._config):
                self._engine = model, Engine(*arguments)
            else:
                self._engine = model, FallbackEngine(*arguments, token_bytes(self._config, self._dtype))
        return self._engine[1]
