"""Saves and restores a rank's weights and optimizer state, under names that are the same in every layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from nemo_rl.parallel.dtensor import local
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.training.backends.automodel.part import ModelPart
from nemo_rl.training.proxy_optimizer import ProxyOptimizer
from nemo_rl.training.state import eight_bit, shards
from nemo_rl.training.state.saving import Snapshot, read_scalars

_GROUP = "param_group"
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}


def _split_state(tensors: dict[str, Tensor], optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the optimizer's tensors and its scalars, such as Adam's step, each named `<parameter>.<key>`."""
    state = {f"{name}.{key}": value for name, t in tensors.items() for key, value in optimizer.state.get(t, {}).items()}
    large = {name: value for name, value in state.items() if torch.is_tensor(value) and value.ndim}
    return large, {name: v.item() if torch.is_tensor(v) else v for name, v in state.items() if name not in large}


def _by_shard(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state is made of plain tensors for this rank's shards, as bitsandbytes' is."""
    return isinstance(optimizer, ProxyOptimizer) and optimizer.by_shard


def _group_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return the numbers that some optimizers keep per group, such as a step count, but not the recipe's settings."""
    return {
        f"{_GROUP}.{key}": value
        for key, value in optimizer.param_groups[0].items()
        if isinstance(value, int | float) and key not in _SCHEDULED and value != optimizer.defaults.get(key)
    }


def _weights(tensors: dict[str, Tensor], adapters_only: bool) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or not adapters_only}


def _writes(tensor: Tensor, mesh: Mesh) -> bool:
    """Whether this rank is the first of those that hold its shard."""
    if not isinstance(tensor, DTensor):
        return mesh.leads_stage
    devices = tensor.device_mesh
    axes = zip(devices.get_coordinate() or (), tensor.placements, strict=True)
    copy_within = any(index for index, placement in axes if isinstance(placement, Replicate))
    copy_across = mesh.tp and mesh.tp.rank() and devices.size() < mesh.stage_size
    return not copy_within and not copy_across and local(tensor).numel() > 0


def snapshot(part: ModelPart, optimizer: Optimizer | None, mesh: Mesh, adapters_only: bool) -> Snapshot:
    """Copy this rank's shards of the weights, and of any optimizer's state, to host memory. Nothing is gathered."""

    def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: t.detach().to("cpu", copy=True) for name, t in tensors.items() if _writes(t, mesh)}

    weights = copied(_weights(part.own, adapters_only))
    if optimizer is None:
        return Snapshot(weights)
    large, scalars = _split_state(part.own, optimizer)
    state = {} if _by_shard(optimizer) else copied(large)
    for name, tensor in part.own.items() if _by_shard(optimizer) else ():
        state |= eight_bit.as_saved(name, tensor, optimizer.state.get(tensor, {})) if _writes(tensor, mesh) else {}
    return Snapshot(weights, state, scalars | _group_state(optimizer))


@torch.no_grad()
def load(part: ModelPart, optimizer: Optimizer, folder: Path, adapters_only: bool) -> None:
    """Read this rank's shards of the weights and the optimizer state from a checkpoint of any layout."""
    scalars = read_scalars(folder)
    mirror = {part.tied[0]: part.tensors[part.tied[1]]} if part.tied and part.tied[1] in part.tensors else {}
    # A parameter has no state until it has had a gradient.
    updated = {name.rpartition(".")[0] for name in [*scalars, *shards.stored(folder / "optimizer")]}
    for name, tensor in [*part.own.items(), *mirror.items()]:
        tensor.grad = torch.zeros_like(tensor) if tensor.requires_grad and name in updated else None
    if updated:
        optimizer.step()  # makes the state's tensors; whatever it does to the weights is overwritten below
        optimizer.zero_grad()
    for group in optimizer.param_groups:
        group |= {key.removeprefix(f"{_GROUP}."): v for key, v in scalars.items() if key.startswith(f"{_GROUP}.")}

    for named in (part.own, mirror):  # a mirror reads what was saved for the embedding
        shards.read({name: t.detach() for name, t in _weights(named, adapters_only).items()}, folder / "weights")
        if _by_shard(optimizer):
            eight_bit.restore(named, optimizer.state, folder / "optimizer")
        elif (folder / "optimizer").is_dir():  # Adagrad has state from the start, saved or not
            shards.read(_split_state(named, optimizer)[0], folder / "optimizer")
        for name, tensor in named.items():
            state = optimizer.state.get(tensor, {})
            for key in [key for key in state if f"{name}.{key}" in scalars]:
                value = scalars[f"{name}.{key}"]
                state[key] = state[key].fill_(value) if torch.is_tensor(state[key]) else value
