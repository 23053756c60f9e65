"""Helpers for DTensor parameters: shard them, fill them, and run a module's own code on its local shards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, differentiably, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def fill(tensor: Tensor, full: Tensor) -> None:
    """Copy into a tensor, or into this rank's shard of a DTensor, a full tensor that every rank has."""
    if isinstance(tensor, DTensor):
        full = distribute_tensor(full, tensor.device_mesh, tensor.placements, src_data_rank=None)
    local(tensor.detach()).copy_(local(full))


def shard(module: nn.Module, name: str, mesh: DeviceMesh, dim: int) -> None:
    """Replace the module's parameter `name`, if it has one, by a DTensor that is sharded along `dim`."""
    if (parameter := getattr(module, name, None)) is not None:
        sharded = distribute_tensor(parameter, mesh, [Shard(dim)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(sharded, requires_grad=parameter.requires_grad))


def run_locally(module: nn.Module, view: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> None:
    """Make the module's `forward` see `view(name, local shard)` in place of each of its own parameters."""
    forward, vars(module)["local_view"] = module.forward, view

    def forward_on_shards(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the caller has swapped them, so that the graph takes plain tensors
            return forward(*args, **kwargs)
        with local_parameters([module]):
            return forward(*args, **kwargs)

    module.forward = forward_on_shards


@contextmanager
def local_parameters(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the context, each of `modules` that went through `run_locally` has its local views as parameters."""
    saved: list[Any] = [(module, dict(module._parameters)) for module in modules if "local_view" in vars(module)]
    try:
        for module, parameters in saved:
            view = module.local_view
            module._parameters.update({name: view(name, local(p)) for name, p in parameters.items() if p is not None})
        yield
    finally:
        for module, parameters in saved:
            module._parameters.update(parameters)
