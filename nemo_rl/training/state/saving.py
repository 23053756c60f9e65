"""Writes and reads a worker's share of a checkpoint. Tensors have Hugging Face's names on every back end."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.durable import Fingerprint, fingerprint, sync
from nemo_rl.models import lora
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.training.state import shards

_READ_BYTES = 1 << 30


@dataclass
class Snapshot:
    """Host copies of what one rank writes to a checkpoint: full tensors or DTensor shards, each on one rank only.

    The optimizer's tensors and scalars are named `<parameter>.<key>`. Only a stage's first rank writes its scalars.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)


def begin_writing(snapshot: Snapshot, folder: Path, mesh: Mesh, optimizer: bool) -> Future[dict[str, Fingerprint]]:
    """Write and sync the snapshot on a background thread. The future gives the fingerprints of this rank's files.

    Without `optimizer`, the weights alone are written.
    """
    parts = {"weights": snapshot.weights} | ({"optimizer": snapshot.optimizer} if optimizer else {})

    def write() -> dict[str, Fingerprint]:
        files = []
        for kind, tensors in parts.items():
            (folder / kind).mkdir(exist_ok=True)
            files += shards.write(tensors, folder / kind, mesh.rank)
            tensors.clear()
        if optimizer and mesh.leads_stage:
            files.append(folder / "optimizer" / f"scalars-{mesh.stage:05d}.json")
            files[-1].write_text(json.dumps(snapshot.scalars))
        for file in files:
            sync(file)
        return {str(file.relative_to(folder)): fingerprint(file) for file in files}

    executor = ThreadPoolExecutor(1, "nemo_rl checkpoint")
    future = executor.submit(write)
    executor.shutdown(wait=False)
    return future


def with_saved_adapters(policy: PolicyConfig, folder: Path) -> PolicyConfig:
    """Return the config with LoRA on the layers that a checkpoint has adapted, which need not be today's default."""
    adapters = policy.dtensor_cfg.lora_cfg
    if not adapters.enabled or adapters.target_modules:
        return policy
    policy = policy.model_copy(deep=True)
    policy.dtensor_cfg.lora_cfg.target_modules = lora.adapted(shards.stored(folder / "weights"))
    return policy


def read_scalars(folder: Path) -> dict[str, float]:
    """Read the optimizer's scalars of all stages, such as Adam's step counts, from a checkpoint."""
    files = (folder / "optimizer").glob("scalars-*.json")
    return {name: value for file in files for name, value in json.loads(file.read_text()).items()}


def read_tensors(folder: Path, like: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield full tensors from a checkpoint's `weights` or `optimizer` folder, reading about 1 GiB at a time.

    `like` gives the name, shape and dtype of each. Its values must be plain tensors, and may be on the meta device.
    """
    for names in shards.bucketed({name: tensor.nbytes for name, tensor in like.items()}, _READ_BYTES):
        yield from shards.read_whole(folder, like, names).items()
