"""Lets a module's own code run on its shard of its parameters."""

from collections.abc import Callable
from typing import Any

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
    forward = module.forward

    def forward_on_shards(*args: Any, **kwargs: Any) -> Any:
        parameters: dict[str, Any] = module._parameters
        whole = dict(parameters)
        parameters.update({name: view(name, local(p)) for name, p in whole.items() if p is not None})
        try:
            return forward(*args, **kwargs)
        finally:
            parameters.update(whole)

    module.forward = forward_on_shards
