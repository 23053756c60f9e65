"""Reduces the ranks' gradients to the gradient that one device would have computed, and clips it."""

import math

import torch
import torch.distributed as dist
from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from nemo_rl.parallel.collectives import start_transfers
from nemo_rl.parallel.dtensor import fill, local
from nemo_rl.training.backends.automodel.mesh import AutomodelMesh
from nemo_rl.training.backends.automodel.part import ModelPart


def full_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Gather a tensor from its shards. It is a collective, so an offloaded tensor first moves to `device`."""
    tensor = tensor.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _gradients(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}


@torch.no_grad()
def finish_gradients(part: ModelPart, mesh: AutomodelMesh, device: torch.device) -> None:
    """Complete what FSDP leaves out: sum over TP replicas, rescale the experts, and sum tied embeddings.

    Call it once for each optimizer step. A second call would count the partial gradients twice.
    """
    for tensor in part.tensors.values():
        if tensor.requires_grad and tensor.grad is None:  # every backward pass was skipped; momentum still moves it
            tensor.grad = torch.zeros_like(tensor)
    gradients = _gradients(part.tensors)
    synchronize_tp_replica_gradients([part.model], mesh.devices)
    if mesh.experts is not None:
        # FSDP averaged the experts over `ep_shard` alone, and without SP each TP rank sent them the same tokens.
        distinct = mesh.averaged * (mesh.devices["tp"].size() if mesh.sequence_parallel else 1)
        scale = distinct / mesh.averaged / mesh.experts["ep"].size()
        for gradient in gradients.values():
            if isinstance(gradient, DTensor) and "ep" in (gradient.device_mesh.mesh_dim_names or ()):
                local(gradient).mul_(scale)
    if part.tied and (here := [gradients[name] for name in part.tied if name in gradients]):
        _sum_tied(here, mesh, device)


def _sum_tied(gradients: list[Tensor], mesh: AutomodelMesh, device: torch.device) -> None:
    if mesh.pp is None:
        total = full_tensor(gradients[0], device) + full_tensor(gradients[1], device)
        for gradient in gradients:
            fill(gradient, total)
        return
    own, peer = local(gradients[0]), mesh.stages - 1 - mesh.stage
    sent = own.to(device).contiguous()
    other = torch.empty_like(sent)
    start_transfers(mesh.pp, [(sent, peer)], [(other, peer)])()
    own.add_(other.to(own.device))


@torch.no_grad()
def clip_gradients(part: ModelPart, mesh: AutomodelMesh, device: torch.device, max_norm: float | None) -> float:
    """Scale the gradient down to `max_norm`, and return its norm before clipping, which is the same on every rank."""
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for gradient in _gradients(part.own).values():
        shards = 1
        if isinstance(gradient, DTensor):
            sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not isinstance(placement, Replicate))
        # By rows first: one fp32 sum over a whole embedding would lose digits, and differently in each layout.
        rows = torch.linalg.vector_norm(local(gradient), dim=-1)
        squares += rows.double().square().sum().to(device) * shards / mesh.stage_size
    dist.all_reduce(squares)
    norm = math.sqrt(squares.item())
    if max_norm is not None and max_norm < norm < math.inf:
        for gradient in _gradients(part.tensors).values():
            local(gradient).mul_(max_norm / norm)
    return norm
