"""Matrix products, each by the fastest kernel for its shape. Only large fp32 weights on an x86 CPU have a choice."""

import torch
from torch import Tensor, nn

from nemo_rl.models import native

# torch 2.13 sends fp32 products to MKL, which is slower than our kernel on an AMD CPU with AVX-512.
ALL_SHAPES = native.VECTORS == "AVX512" and "AMD" in getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")
# With a smaller weight, the set-up of a call costs more than it saves.
SMALLEST_WEIGHT = 2**16
FEW_ROWS = range(3, 65)
_TILE_ROWS = 6


def _has_choice(weight: Tensor, *others: Tensor) -> bool:
    return weight.numel() >= SMALLEST_WEIGHT and len(weight) >= _TILE_ROWS and native.takes(weight, *others)


def _multiply(a: Tensor, b: Tensor, c: Tensor, add: bool = False) -> None:
    (m, k), n = a.shape, c.shape[1]
    assert b.shape == (k, n) and len(c) == m >= _TILE_ROWS, (a.shape, b.shape, c.shape)
    native.call("multiply", [number for x in (a, b, c) for number in (x.data_ptr(), *x.stride())], m, n, k, int(add))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for use outside autograd."""
    if _has_choice(weight, x) and x.shape[-1] == weight.shape[1]:
        rows = x.reshape(-1, x.shape[-1])
        few = len(rows) in FEW_ROWS and weight.is_contiguous()
        if few or (ALL_SHAPES and len(rows) >= _TILE_ROWS):
            output = x.new_empty(*x.shape[:-1], len(weight))
            if few:  # BLAS copies the weight into panels, which here costs as much as the arithmetic. This copies x.
                _multiply(weight, rows.T, output.view(len(rows), -1).T)
            else:
                _multiply(rows, weight.T, output.view(len(rows), -1))
            return output if bias is None else output.add_(bias)
    return nn.functional.linear(x, weight, bias)


def add_outer(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add [tokens, a]ᵀ · [tokens, b] to the [a, b] `total`, without a second tensor of its size."""
    if ALL_SHAPES and _has_choice(total, left, right):
        _multiply(left.T, right, total, add=True)
    elif total.dtype == left.dtype:
        total.addmm_(left.T, right)
    else:
        for part, columns in zip(total.split(8192), left.split(8192, dim=1), strict=True):
            part += columns.T @ right
