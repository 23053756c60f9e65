"""The engine as it lives on one worker."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.cluster import progress, transfer
from nemo_rl.cluster.interface import Rank
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError
from nemo_rl.generation.backends.builtin.engine import Engine
from nemo_rl.generation.backends.builtin.fallback import FallbackEngine
from nemo_rl.generation.backends.builtin.memory import token_bytes
from nemo_rl.generation.backends.builtin.replica import Replica
from nemo_rl.generation.backends.builtin.samples import Group
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.loading import compute_dtype
from nemo_rl.models.quirks import only_attends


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

    def read_in_place(self, model: nn.Module) -> None:
        self._model, self._replica = model, None

    def begin_refit(self) -> None:
        self._model = None
        self._replica = self._replica or Replica(self._config, self._dtype, self._device)
        self._replica.begin_refit()

    def load_bucket(self, bucket: Mapping[str, Tensor]) -> None:
        assert self._replica
        self._replica.load(transfer.receive(bucket, self._rank))
        progress.tick()

    def end_refit(self) -> None:
        assert self._replica
        self._replica.end_refit()
        self._model = self._replica.model

    @torch.no_grad()  # not inference_mode: FSDP would keep tensors made here, and training could not use them
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._model is None:
            raise RunError("the engine has no weights; `load_weights` must succeed before `generate`")
        groups = [Group(request) for request in requests]
        if work := [group for group in groups if group.samples]:
            self._engine_for(self._model).complete(work, sampling)
        if self._device.type == "cuda" and self._generation.colocated.enabled:
            torch.cuda.empty_cache()  # the cache's blocks have the wrong sizes for training
        return [[sample.completion() for sample in group.samples] for group in groups]

    def _engine_for(self, model: nn.Module) -> Engine | FallbackEngine:
        if self._engine is None or self._engine[0] is not model:
            arguments = model, self._device, self._generation.builtin_cfg, self._stop
            if only_attends(self._config):
                self._engine = model, Engine(*arguments)
            else:
                self._engine = model, FallbackEngine(*arguments, token_bytes(self._config, self._dtype))
        return self._engine[1]
