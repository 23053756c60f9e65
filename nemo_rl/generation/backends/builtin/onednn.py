"""Faster linear layers on a CPU, with no change to the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_SMALLEST_WEIGHT = 2**16
"""Below this many numbers, oneDNN's set-up costs more than it saves."""


def fast_linear(device: torch.device) -> AbstractContextManager[Any]:
    """Within this context, and with gradients off, large fp32 `linear` calls on an x86 CPU run on oneDNN.

    torch 2.13 sends them to MKL, which took twice as long on an AMD EPYC with AVX-512.
    """
    x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return _OneDnnLinear() if device.type == "cpu" and x86 else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and len(args) == 3 and _suits(args[0], args[1]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    return (
        type(weight) in (Tensor, nn.Parameter)
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST_WEIGHT
        and weight.is_contiguous()
        and inputs.numel() > 0
    )
