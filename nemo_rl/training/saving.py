"""A worker's share of a checkpoint, under Hugging Face's names, which no layout or back end changes."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from nemo_rl.durable import Fingerprint, fingerprint, sync
from nemo_rl.training import shards
from nemo_rl.training.mesh import Mesh

_READ_BYTES = 1 << 30


@dataclass
class Snapshot:
    """Copies in host memory of what one rank writes: whole tensors or DTensor shards, none of them on two ranks.

    The optimizer's tensors and scalars are named `<parameter>.<key>`. A stage's first rank writes its scalars.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)


def begin_writing(snapshot: Snapshot, folder: Path, mesh: Mesh) -> Future[dict[str, Fingerprint]]:
    """Write durably, in the background. The result lists this rank's files."""

    def write() -> dict[str, Fingerprint]:
        files = []
        for kind, tensors in {"weights": snapshot.weights, "optimizer": snapshot.optimizer}.items():
            (folder / kind).mkdir(exist_ok=True)
            files += shards.write(tensors, folder / kind, mesh.rank)
            tensors.clear()
        if mesh.leads_stage:
            files.append(folder / "optimizer" / f"scalars-{mesh.stage:05d}.json")
            files[-1].write_text(json.dumps(snapshot.scalars))
        for file in files:
            sync(file)
        return {str(file.relative_to(folder)): fingerprint(file) for file in files}

    executor = ThreadPoolExecutor(1, "nemo_rl checkpoint")
    future = executor.submit(write)
    executor.shutdown(wait=False)
    return future


def read_scalars(folder: Path) -> dict[str, float]:
    files = (folder / "optimizer").glob("scalars-*.json")
    return {name: value for file in files for name, value in json.loads(file.read_text()).items()}


def read_tensors(folder: Path, like: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors of `weights` or `optimizer`, with a bounded number in memory. `like` gives plain ones' shapes."""
    for names in shards.bucketed({name: tensor.nbytes for name, tensor in like.items()}, _READ_BYTES):
        yield from shards.read_whole(folder, like, names).items()
