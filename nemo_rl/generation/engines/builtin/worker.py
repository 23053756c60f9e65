"""A generation worker that runs the built-in engine in its own process."""

import hashlib
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.batch import Image
from nemo_rl.cluster.interface import Rank
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.config.schema.policy import LoRAConfig, PolicyConfig
from nemo_rl.generation.engine import Job, Launch, Output, Picture
from nemo_rl.generation.engines.builtin.engine import BuiltinEngine
from nemo_rl.generation.engines.builtin.sample import LocalPicture
from nemo_rl.generation.refit_check import RefitCheck
from nemo_rl.generation.stopping import StopRule
from nemo_rl.generation.worker import GenerationWorker
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import compute_dtype


class BuiltinWorker(GenerationWorker):
    """Weights and images reach the engine without a copy. With `recompute`, samples under way are read again after a
    refit. `slice_s` is how long an interruptible call works before it comes back for new requests."""

    title = "the built-in engine"

    def __init__(
        self,
        rank: Rank,
        policy: PolicyConfig,
        config: PreTrainedConfig,
        stop: StopRule,
        recompute: bool,
        slice_s: float,
    ) -> None:
        super().__init__(rank, policy, config, stop, slice_s)
        dtype = str(compute_dtype(policy.precision, rank.device)).removeprefix("torch.")
        options = policy.generation.builtin_cfg.model_dump(exclude_unset=True)
        launch = Launch(policy.model_name, {}, dtype, rank.device.type, policy.max_total_sequence_length, True, options)
        self._engine = BuiltinEngine(launch, config, rank.device)
        self._engine.recomputes, self._engine.key = recompute, policy.key("generation")

    def read_in_place(self, model: nn.Module) -> None:
        self._engine.read_in_place(model)
        self._version += 1

    def build_adapted(self, config: LoRAConfig, storage: BaseStorage, shared: Mapping[str, Tensor] | None) -> None:
        if not self._stands_by:
            self._engine.build_adapted(config, storage, shared)

    def begin_adapter_refit(self, with_base: bool) -> None:
        """Expect the adapter of the model that `build_adapted` has made, and its base too if `with_base`."""
        replica = self._engine.replica
        assert replica
        self._refit_check = RefitCheck(replica.tensors if with_base else replica.adapter)

    def sizes(self) -> Sizes | None:
        return self._engine.sizes

    def reuse_sizes(self, sizes: Sizes) -> None:
        self._engine.saved_sizes = sizes

    def sleep(self) -> bool:
        self._engine.sleep()
        return False

    def close(self) -> None:
        vars(self).pop("_engine", None)

    def _begin_refit(self) -> None:
        self._engine.begin_refit()

    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        self._engine.load_tensors(tensors)

    def _end_refit(self) -> None:
        self._engine.end_refit()

    def _check(self, job: Job) -> None:
        self._engine.checked(job)

    def _exchange(self, jobs: list[Job], aborted: list[int], step: bool) -> list[Output]:
        if aborted:
            self._engine.abort(aborted)
        for job in jobs:
            self._engine.add(job)
        return self._engine.step() if step else []

    def _picture(self, image: Image) -> Picture:
        return LocalPicture(hashlib.sha256(image.file).hexdigest(), image.places, {}, image)
