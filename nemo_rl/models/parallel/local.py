"""Lets a module's own code run on its shard of its parameters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, through which gradients flow back."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def fill(tensor: Tensor, whole: Tensor) -> None:
    """Give a tensor, or this rank's shard of it, the value of a whole one that every rank has."""
    if isinstance(tensor, DTensor):
        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    local(tensor.detach()).copy_(local(whole))


def shard(module: nn.Module, name: str, mesh: DeviceMesh, dim: int) -> None:
    """Shard one of a module's parameters, if it has it."""
    if (parameter := getattr(module, name, None)) is not None:
        sharded = distribute_tensor(parameter, mesh, [Shard(dim)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(sharded, requires_grad=parameter.requires_grad))


def run_locally(module: nn.Module, view: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> None:
    """During `forward`, show the module `view(name, local part)` in place of each of its own parameters."""
    forward, vars(module)["local_view"] = module.forward, view

    def forward_on_shards(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the caller has swapped them, so that the graph takes plain tensors
            return forward(*args, **kwargs)
        with local_parameters([module]):
            return forward(*args, **kwargs)

    module.forward = forward_on_shards


@contextmanager
def local_parameters(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Swap in the views of their parameters that `run_locally` has given to any of these modules."""
    whole: list[Any] = [(module, dict(module._parameters)) for module in modules if "local_view" in vars(module)]
    try:
        for module, parameters in whole:
            view = module.local_view
            module._parameters.update({name: view(name, local(p)) for name, p in parameters.items() if p is not None})
        yield
    finally:
        for module, parameters in whole:
            module._parameters.update(parameters)
