"""Matrix products, each by the fastest kernel for its shape. Only large fp32 weights on an x86 CPU have a choice."""

import torch
from torch import Tensor, nn

from nemo_rl.models import native

# torch 2.13 sends fp32 products to MKL, which takes twice as long as oneDNN on an AMD CPU with AVX-512.
ONEDNN = native.VECTORS == "AVX512" and torch.backends.mkldnn.is_available()
# With a smaller weight, the set-up of a call costs more than it saves.
SMALLEST_WEIGHT = 2**16
FEW_ROWS = range(3, 65)


def _has_choice(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and weight.is_cpu
        and weight.numel() >= SMALLEST_WEIGHT
        and type(x) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and x.dtype == weight.dtype == torch.float32
        and x.numel() > 0
        and x.shape[-1] == weight.shape[1]
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for use outside autograd."""
    if _has_choice(x, weight):
        (outputs, inputs), rows = weight.shape, x.numel() // x.shape[-1]
        if rows in FEW_ROWS and outputs >= 6 and weight.is_contiguous() and native.kernels():
            tensors = x.contiguous(), weight, x.new_empty(*x.shape[:-1], outputs), x.new_empty(rows + 31, inputs)
            native.call("few_rows", *tensors, rows, outputs, inputs)
            return tensors[2] if bias is None else tensors[2].add_(bias)
        if ONEDNN:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # pyright: ignore[reportCallIssue]
    return nn.functional.linear(x, weight, bias)


def add_outer(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add [tokens, a]ᵀ · [tokens, b] to the [a, b] `total`, without a second tensor of its size."""
    if total.dtype == left.dtype and not (ONEDNN and total.is_cpu):
        total.addmm_(left.T, right)
        return
    for part, columns in zip(total.split(8192), left.split(8192, dim=1), strict=True):
        part += product(columns.T, right.T)
