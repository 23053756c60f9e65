"""The interface through which algorithms use a trainer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from nemo_rl.batch import Batch
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.cluster.transfer import Supply
from nemo_rl.config.schema.policy import LoRAConfig, PolicyConfig
from nemo_rl.durable import Fingerprint
from nemo_rl.metrics import Metrics
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.objectives.interface import DistributionHead, Head, Loss
from nemo_rl.training.accumulation import GradientSum
from nemo_rl.training.flops import WorkDone


@dataclass(frozen=True)
class UnmergedWeights:
    """A LoRA trainer's weights as a frozen base and an adapter, for an engine that keeps the two apart.

    Attributes:
        identity: the same object for as long as the base is the same.
        shared: the base's own tensors by name, if they are whole and in this process.
        source: the base as it is stored, or the trained weights, for a transfer to the given workers.
    """

    config: LoRAConfig
    storage: BaseStorage
    identity: object
    shared: Mapping[str, Tensor] | None
    source: Callable[[WorkerGroup, Literal["base", "adapter"]], Supply]


class Weights(Protocol):
    """A model's current weights, for a generator to read.

    A trainer's also have `source(workers)`, with which the same buckets go from device to device and not through the
    driver, and under LoRA `unmerged()`.
    """

    @property
    def model(self) -> nn.Module | None:
        """The live Hugging Face model if all of it is in this process, and otherwise None."""

    def buckets(self, workers: WorkerGroup) -> Iterator[Mapping[str, Tensor]]:
        """Yield the weights in buckets of bounded size, for a refit of `workers`.

        Every tensor comes once, unsharded, in the compute precision and under its Hugging Face `state_dict` name. A
        tied tensor comes under its first name.
        """
        ...

    def offload(self, *, keep_weights: bool) -> None:
        """Free the trainer's device memory for an engine. The trainer reloads its tensors when it next needs them."""
        ...


class Trainer(Protocol):
    """A model on any number of workers. No result depends on the micro-batch size, packing or parallel layout."""

    work: WorkDone
    """The tokens and FLOPs of the calls of `train` since this was last reset."""
    updates: int
    """The number of updates that have been begun. While it stays the same, so does all that `save` stores."""

    def infer(self, batch: Batch, head: Head) -> dict[str, Tensor]:
        """Compute the head's [tokens] outputs without a gradient.

        The outputs for a `StoredBatch` stay in the object store too, and can only be added to that batch's `tokens`.
        With router replay, a policy also records its choice of experts in `batch`, from which `train` replays it.
        """
        ...

    def infer_sharded(self, batch: Batch, head: DistributionHead) -> list[list[Handle[dict[str, Tensor]]]]:
        """Run a head that `stays_sharded`, and return for each sample the handles to its outputs.

        The outputs stay on the workers and never reach the driver. Each handle refers to some of the sample's trained
        `positions`, in ascending order, and to the outputs at those.
        """
        ...

    def train(self, batch: Batch, loss: Loss, *, step_scheduler: bool = True) -> Metrics:
        """Take one optimizer step for each `train_global_batch_size` samples or pairs, and then one scheduler step.

        Returns `loss`, `grad_norm` (before clipping), `lr`, `skipped_updates` and the loss's own metrics.
        """
        ...

    def most_parts(self, samples: int) -> int:
        """Return the most parts in which a `gradient_sum` over so many samples should be added up."""
        ...

    def gradient_sum(self, loss: Loss) -> GradientSum:
        """Begin the gradient of one optimizer step, for a batch that arrives in parts. `step_optimizer` applies it."""
        ...

    def step_optimizer(self) -> Metrics:
        """Update the weights with the finished gradient, and return `grad_norm`, `lr` and `skipped_updates`."""
        ...

    def step_scheduler(self) -> None:
        """Take the scheduler step that `train` was told to leave out. `load` counts on one for each step of the run."""
        ...

    def evaluate(self, batch: Batch, loss: Loss) -> Metrics:
        """Return `loss` and the loss's own metrics, without changing the model."""
        ...

    def reference(self) -> "Trainer":
        """Return a frozen copy of the model as it was before training, on the same workers, for `infer`."""
        ...

    def colocate(self, config: PolicyConfig, **settings: Any) -> "Trainer":
        """Build another model on the same workers, which is offloaded with this one. `settings` go to `ModelSpec`."""
        ...

    def weights(self) -> Weights: ...

    def trained(self) -> dict[str, Tensor]:
        """Gather all the weights that are trained at once. This is meant for LoRA, where they are small."""
        ...

    def export(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Write the weights that the workers hold, by default in fp32, as a folder that transformers loads."""
        ...

    def save(self, folder: Path) -> Callable[[], dict[str, Fingerprint]]:
        """Copy the weights and optimizer state now, and write them in the background while training goes on.

        It returns a function that any thread may call to wait until they are safely on disk. That function returns the
        files' fingerprints by name, or raises `OSError`.
        """
        ...

    def load(self, folder: Path, steps: int) -> None:
        """Restore a checkpoint that any parallel layout saved after `steps` calls of `train`."""
        ...
