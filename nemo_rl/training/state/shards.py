"""Stores sharded tensors with `torch.distributed.checkpoint`, as safetensors, so that loading unpickles nothing.

Each rank writes its own shards with their offsets, and runs no collective. Any other layout can read them back.
"""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError
from nemo_rl.parallel.dtensor import local

# The writer holds one file's bytes in memory.
_FILE_BYTES = 512 << 20

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # we pass `no_dist` on purpose


def bucketed(sizes: Mapping[str, int], limit: float) -> Iterator[list[str]]:
    """Group the names, in order, into lists whose sizes add up to at most `limit`. A larger item gets its own list."""
    names, used = [], 0
    for name, size in sizes.items():
        if names and used + size > limit:
            yield names
            names, used = [], 0
        names.append(name)
        used += size
    if names:
        yield names


class _RankWriter(dcp.HuggingFaceStorageWriter):
    """Names its files by the rank, which the base class learns only through a collective."""

    shard = 0

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        (plan,) = super().prepare_global_plan(plans)
        return [dataclasses.replace(plan, storage_data=plan.storage_data | {"shard_index": self.shard})]


def write(tensors: dict[str, Tensor], folder: Path, rank: int) -> list[Path]:
    """Write this rank's shards durably, and return its files."""
    if not tensors:
        return []
    buckets = bucketed({name: local(tensor).nbytes for name, tensor in tensors.items()}, _FILE_BYTES)
    files = {name: number for number, names in enumerate(buckets, 1) for name in names}
    writer = _RankWriter(str(folder), files, save_distributed=True)
    writer.shard = rank + 1
    _unwrapped(dcp.save, tensors, storage_writer=writer)
    return sorted(folder.glob(f"shard-{writer.shard:05d}-*"))


def read(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors, or this rank's shards of them, in place."""
    saved = stored(folder)
    for name, tensor in tensors.items():
        if name not in saved or saved[name].shape != tensor.shape:
            found = f"has it as {list(saved[name].shape)}" if name in saved else "lacks it"
            raise UserError(
                f"the recipe needs {name} with the shape {list(tensor.shape)}, but {folder} {found}; "
                "go back to the model and optimizer that it was saved with"
            )
    for names in bucketed({name: local(tensor).nbytes for name, tensor in tensors.items()}, 8 * _FILE_BYTES):
        reader = dcp.HuggingFaceStorageReader(str(folder))
        _unwrapped(dcp.load, {name: tensors[name] for name in names}, storage_reader=reader)
        progress.tick()


def stored(folder: Path) -> dict[str, Tensor]:
    """List the tensors in a folder, as meta tensors with their full shapes. A missing folder has none."""
    if not folder.is_dir():
        return {}
    entries: dict[str, Any] = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    for name, entry in entries.items():  # torch's reader would silently leave a missing shard's part unfilled
        if sum({chunk.offsets: math.prod(chunk.sizes) for chunk in entry.chunks}.values()) != math.prod(entry.size):
            raise UserError(f"the shards in {folder} do not make up the whole of {name}; use another checkpoint")
    return {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta") for name, entry in entries.items()
    }


def read_whole(folder: Path, like: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    """Read the named tensors in full into host memory. `like` gives their shapes and dtypes."""
    tensors = {name: torch.empty_like(like[name], device="cpu") for name in names}
    read(tensors, folder)
    return tensors


def _unwrapped(function: Any, tensors: dict[str, Tensor], **storage: Any) -> None:
    try:
        function(tensors, no_dist=True, **storage)
    except CheckpointException as error:  # a BaseException, which hides the cause from ordinary handlers
        raise next(iter(error.failures.values()))[0] from None
