"""The Trainer as algorithms see it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from nemo_rl.batch import Batch
from nemo_rl.cluster.held import Held
from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.durable import Fingerprint
from nemo_rl.metrics import Metrics
from nemo_rl.objectives.interface import Head, Loss, Reader
from nemo_rl.training.work import Work


class Weights(Protocol):
    """A trainer's current weights, for a generator to read."""

    @property
    def model(self) -> nn.Module | None:
        """The live Hugging Face model, when the whole of it is in this process."""

    def buckets(self, workers: WorkerGroup) -> Iterator[Any]:
        """Every tensor once, whole, in the compute precision and under its `state_dict` name in the Hugging Face
        model; tied tensors come under their first name. A bucket is of bounded size. Each of `workers` must pass it
        to `cluster.transfer.receive` before the next is asked for."""
        ...

    def offload(self, *, keep_weights: bool) -> None:
        """Make room on the trainer's devices for an engine. The trainer takes back what it needs when it needs it."""
        ...


class Trainer(Protocol):
    """A model on any number of workers. No result depends on micro-batch size, packing or layout."""

    work: Work
    """What `train` has done since this was last set."""

    def infer(self, batch: Batch, head: Head) -> dict[str, Tensor]:
        """The head's [tokens] outputs, with no gradient.

        With router replay, a policy also notes the experts that it chose in the batch, where `train` finds them.
        """
        ...

    def hold(self, batch: Batch, head: Reader) -> list[list[Held[dict[str, Tensor]]]]:
        """For each sample, the outputs of a head that `stays_sharded`, in parts that never reach the driver.

        A part has some of the sample's trained `positions`, in order, and the outputs at those.
        """
        ...

    def train(self, batch: Batch, loss: Loss) -> Metrics:
        """One optimizer step for each `train_global_batch_size` units, then one scheduler step.

        Returns `loss`, `grad_norm` (before clipping), `lr`, `skipped_updates` and the loss's own metrics.
        """
        ...

    def evaluate(self, batch: Batch, loss: Loss) -> Metrics:
        """`loss` and the loss's own metrics. Nothing changes."""
        ...

    def reference(self) -> "Trainer":
        """The model as it was before training, frozen, on the same workers. It is for `infer`."""
        ...

    def guest(self, config: PolicyConfig, **settings: Any) -> "Trainer":
        """Another model on the same workers, with the `settings` of `ModelSpec`. It is offloaded with this one."""
        ...

    def weights(self) -> Weights: ...

    def export(self, folder: Path) -> None:
        """Write weights and config as a folder that transformers loads."""
        ...

    def save(self, folder: Path) -> Callable[[], dict[str, Fingerprint]]:
        """Copy weights and optimizer state now, and write them in the background while training goes on.

        The function returned waits, from any thread, until they are durable. It lists the files, or raises `OSError`.
        """
        ...

    def load(self, folder: Path, steps: int) -> None:
        """Go on from what any layout saved after `steps` calls of `train`."""
        ...
