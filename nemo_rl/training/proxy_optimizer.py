"""Runs an optimizer on other tensors than the model's parameters: on their plain shards, or on copies on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nemo_rl.parallel.dtensor import local


class ProxyOptimizer(Optimizer):
    """Has the parameters in `groups`, and leaves their update to the optimizer that `build` makes for their proxies.

    With `by_shard`, a proxy is this rank's shard as a plain tensor, which is all that bitsandbytes' kernels take. With
    `offload` it is in host memory, and so is the optimizer's state, as in ZeRO-Offload (Ren et al., 2021).
    """

    def __init__(
        self, groups: list[list[nn.Parameter]], build: Callable[[Any], Optimizer], *, by_shard: bool, offload: bool
    ) -> None:
        self.by_shard, self._offload = by_shard, offload
        self._proxies = {parameter: self._proxy(parameter) for group in groups for parameter in group}
        self._inner = build([{"params": [self._proxies[parameter] for parameter in group]} for group in groups])
        settings = zip(self._inner.param_groups, groups, strict=True)
        super().__init__([own | {"params": group} for own, group in settings], self._inner.defaults)

    @property
    def is_paged(self) -> bool:
        """Whether the state is in CUDA's unified memory, which moves to the host when the device fills."""
        return getattr(self._inner, "is_paged", False)

    def _proxy(self, tensor: Tensor) -> Tensor:
        tensor = local(tensor.detach()).detach() if self.by_shard else tensor.detach()
        return tensor.to("cpu", copy=True) if self._offload else tensor

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        for parameter, proxy in self._proxies.items():
            if self._offload:
                local(proxy).copy_(local(parameter))  # a checkpoint may have been loaded since
            else:
                proxy.data = local(parameter).data  # FSDP may have moved it since
            proxy.grad = None if parameter.grad is None or not proxy.numel() else self._proxy(parameter.grad)
        _copy_settings(self, self._inner)  # a scheduler sets the rate here
        self._inner.step()
        _copy_settings(self._inner, self)
        for parameter, proxy in self._proxies.items():
            proxy.grad = None
            if self._offload:
                local(parameter).copy_(local(proxy))
            if state := self._inner.state.get(proxy):
                self.state[parameter] = state


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update(given | {"params": group["params"]})
