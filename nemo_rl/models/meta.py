"""Builds modules whose parameters are on the meta device and whose buffers are real, without allocating weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_LARGE = 1 << 26


class _LargeOnMeta(TorchFunctionMode):
    """Makes each new tensor of over `_LARGE` elements on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = kwargs.get("size", args[0] if args and isinstance(args[0], tuple | list) else args)
            kwargs = kwargs | {"device": "meta"} if math.prod(size) > _LARGE else kwargs
        return func(*args, **kwargs)


def without_weights[M: nn.Module](build: Callable[[], M]) -> M:
    """Call `build`, with the parameters going to the meta device.

    accelerate alone moves a parameter there only once it exists, and one of DeepSeek-V3's takes 30 GB.
    """
    with init_empty_weights(include_buffers=False):
        with _LargeOnMeta():
            module = build()
        return build() if any(buffer.is_meta for buffer in module.buffers()) else module  # as for a long causal mask
