# pyright: reportMissingImports=false
"""Importing this patches megatron-core 0.21, which assumes CUDA, to run on a CPU. A CUDA run never imports it."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from megatron.core import distributed, optimizer  # noqa: F401  (only modules that are loaded get patched)
from megatron.core.transformer.moe import token_dispatcher


def _on_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def made(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return make(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return made


def _type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Report CUDA's names for tensor types, by which Megatron's optimizers tell dtypes apart."""
    found = _real_type(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


# Only Megatron's modules get these patched functions. Patching torch would make transformers skip its RoPE frequencies.
_torch = ModuleType("torch")
vars(_torch).update({name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones")})
vars(_torch)["__getattr__"] = lambda name: getattr(torch, name)
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron.core.") and vars(_module).get("torch") is torch:
        vars(_module)["torch"] = _torch

_cuda: Any = torch.cuda
_cuda.current_device = lambda: "cpu"
for _name in ("synchronize", "current_stream", "is_current_stream_capturing"):
    setattr(_cuda, _name, lambda *args, **kwargs: None)  # a function for each, since Dynamo keys its handlers by them
_cuda.Stream, _cuda.stream = lambda *args, **kwargs: mock.Mock(), nullcontext
# With no dropout, nothing is drawn from the states that Megatron keeps.
_cuda.get_rng_state = _cuda.random.get_rng_state = lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8)

_tensor: Any = torch.Tensor
_real_type = _tensor.type
_tensor.type, _tensor.cuda = _type, lambda tensor, *args, **kwargs: tensor

token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **kwargs: (
    value.numpy() if as_numpy and torch.is_tensor(value) else value
)
torch.compiler.set_stance("force_eager")  # its fused functions would each need a C++ compiler, and seconds of it
