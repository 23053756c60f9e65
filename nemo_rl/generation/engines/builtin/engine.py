"""The built-in engine, behind the same `Engine` contract as vLLM and SGLang."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig

from nemo_rl.cluster import devices
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.config.schema.engines import BuiltinConfig
from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine, Job, Launch, Output, Staged
from nemo_rl.generation.engines.builtin.fallback import FallbackDecoder
from nemo_rl.generation.engines.builtin.memory import CacheBudget
from nemo_rl.generation.engines.builtin.paged import PagedDecoder
from nemo_rl.generation.engines.builtin.replica import Replica
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.models import files
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.quirks import is_attention_only
from nemo_rl.models.remote_code import read_config

logger = logging.getLogger(__name__)

_optimizer_steps: Counter[str] = Counter()
register_optimizer_step_post_hook(lambda *_: _optimizer_steps.update(["all"]))


class BuiltinEngine(Engine):
    """Generates from a replica that is refitted, or from a trainer's live model. `launch.options` is `builtin_cfg`.

    A generation worker runs it in its own process, and passes the `config` and `device` that it has already.

    Attributes:
        replica: the model that refits write to, unless the engine reads a trainer's in place.
        recomputes: whether samples under way are read again after a refit.
        key: the recipe's key for the `generation` section, for messages.
        saved_sizes: those of the run that this one resumes. They must be set before the first weights.
    """

    def __init__(
        self, launch: Launch, config: PreTrainedConfig | None = None, device: torch.device | None = None
    ) -> None:
        super().__init__(launch)
        self.recomputes, self.key = False, "policy.generation"
        self.saved_sizes: Sizes | None = None
        if config is None:
            stored = read_config(Path(launch.folder), trusted=launch.trust_remote_code)
            config = type(stored).from_dict(stored.to_dict() | launch.overrides)
        self._config = config
        self._device, self._dtype = device or torch.empty(0, device=launch.device).device, getattr(torch, launch.dtype)
        self.replica: Replica | None = None
        self._model: Any = None
        self._budget: CacheBudget | None = None
        self._decoder: PagedDecoder | FallbackDecoder | None = None
        self._updates_seen = 0
        if not is_attention_only(self._config):
            logger.warning(
                "`%s` has layers that the engine's KV cache cannot serve, so generation uses transformers' own "
                "cache, one prompt's samples at a time, which is slower",
                self._config.model_type,
            )

    @property
    def sizes(self) -> Sizes | None:
        """Those that the engine has taken from free memory."""
        return self._budget.chosen if self._budget else None

    def read_in_place(self, model: nn.Module) -> None:
        """In place of a refit, generate from a model that lives in this process."""
        self.replica = None
        self._use(model)

    def begin_refit(self) -> None:
        if self.replica is None or self.replica.adapter:
            self.replica = Replica(self._config, self._dtype, self._device)

    def build_adapted(self, config: LoRAConfig, storage: BaseStorage, shared: Mapping[str, Tensor] | None) -> None:
        """In place of `begin_refit`, make a replica with a LoRA adapter, whose base may be a trainer's own tensors."""
        self.replica = Replica(self._config, self._dtype, self._device, (config, storage), shared)

    def load(self, bucket: Staged) -> None:
        assert self.replica
        self.load_tensors(files.as_loaded(self.replica.model, bucket.open(0)))

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """`load` for tensors in this process, which have their `state_dict` names."""
        assert self.replica
        self.replica.load(tensors)

    def end_refit(self) -> None:
        assert self.replica
        self._use(self.replica.model)

    @torch.no_grad()
    def _use(self, model: nn.Module) -> None:
        if self._decoder and model is self._model:
            self._decoder.weights_changed(self.recomputes)
        else:
            limits, max_length = BuiltinConfig(**self.launch.options), self.launch.max_length
            self._budget = CacheBudget(
                limits, self._config, self._dtype, self._device, max_length, self.saved_sizes, self.key
            )
            kind = PagedDecoder if is_attention_only(self._config) else FallbackDecoder
            self._model, self._decoder = model, kind(model, self._device, self._budget)
        self._updates_seen = self._updates()

    def _updates(self) -> int:
        """A number that grows when a live model changes. Fused optimizers do not count in a tensor's version."""
        return 0 if self.replica else _optimizer_steps["all"] + sum(own._version for own in self._model.parameters())

    def checked(self, job: Job) -> Sample:
        """The job as a sample. Raises `UserError` if the engine can never serve it."""
        assert self._decoder
        if len((sample := Sample(job)).images) < len(job.pictures):
            raise UserError("the built-in engine takes images only inside a worker; set the backend to `builtin`")
        self._decoder.check(sample)
        return sample

    def add(self, job: Job) -> None:
        assert self._decoder
        if self._decoder.idle and self._updates_seen != self._updates():  # its cached prefixes are stale
            self._use(self._model)
        self._decoder.add(self.checked(job))

    def abort(self, ids: list[int]) -> None:
        if self._decoder:
            self._decoder.abort(ids)

    @torch.no_grad()  # not inference_mode: FSDP would keep tensors made here, and training could not use them
    def step(self) -> list[Output]:
        assert self._decoder
        return [sample.output() for sample in self._decoder.step() if sample.done or sample.job.stream]

    def sleep(self) -> None:
        """Free the KV cache. The weights stay, because CUDA graphs hold their addresses."""
        if self._decoder:
            self._decoder.sleep()
        devices.release_cache(self._device)
