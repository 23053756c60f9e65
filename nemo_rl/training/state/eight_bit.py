"""Puts the state of bitsandbytes' optimizers (Dettmers et al., 2022) into a form that every layout can read.

A moment has one byte for each value, and a scale for each block of a rank's shard. It is saved as the fp32 values that
those stand for. The scales are saved too, under the shard's position, so the same layout gets the same bytes back.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.parallel.dtensor import local
from nemo_rl.training.state import shards

_BLOCK = 256
_READ_BYTES = 1 << 29


def _moments(name: str, parameter: Tensor, state: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield each moment's number, its name in a checkpoint, and the name of its scales for this rank's shard."""
    start = parameter.__create_chunk_list__()[0].offsets if isinstance(parameter, DTensor) else [0] * parameter.dim()
    position = "_".join(f"{first}+{size}" for first, size in zip(start, local(parameter).shape, strict=True))
    yield from ((n, f"{name}.state{n}", f"{name}.absmax{n}_{position}") for n in "12" if f"state{n}" in state)


def _blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % _BLOCK)).view(-1, _BLOCK)


def _unblocked(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten()[: like.numel()].view(like.shape)


@torch.no_grad()
def as_saved(name: str, parameter: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """Return host copies of a parameter's moments, sharded as it is, and of their scales."""
    saved = {}
    for n, key, scales in _moments(name, parameter, state):
        values = state[f"state{n}"].cpu()
        if values.dtype == torch.uint8:  # a small tensor's moments stay in fp32
            saved[scales] = state[f"absmax{n}"].to("cpu", copy=True)
            values = _unblocked(state[f"qmap{n}"].cpu()[_blocks(values).int()] * saved[scales][:, None], values)
        saved[key] = parameter.detach().to("cpu", copy=True)
        local(saved[key]).copy_(values)
    return saved


@torch.no_grad()
def restore(parameters: Mapping[str, Tensor], states: Mapping[Tensor, dict[str, Any]], folder: Path) -> None:
    """Fill the parameters' moments from a checkpoint's folder. If another layout wrote it, they are rounded anew."""
    stored = shards.stored(folder)
    for names in shards.bucketed({name: local(own).nbytes for name, own in parameters.items()}, _READ_BYTES):
        moments, read = [], {}
        for name in names:
            for n, key, scales in _moments(name, parameters[name], state := states.get(parameters[name], {})):
                moments.append((state, n, key, scales))
                read[key] = parameters[name].detach().to("cpu", copy=True)
                read |= {scales: torch.empty(stored[scales].shape)} if scales in stored else {}
        shards.read(read, folder)
        for state, n, key, scales in moments:
            values = local(read[key])
            if state[f"state{n}"].dtype == torch.uint8:
                blocks, levels = _blocks(values), state[f"qmap{n}"].cpu()
                state[f"absmax{n}"].copy_(absmax := read[scales] if scales in read else blocks.abs().amax(1))
                scaled = (blocks / absmax[:, None]).nan_to_num_(0.0)
                values = _unblocked(torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True), values)
            state[f"state{n}"].copy_(values)
