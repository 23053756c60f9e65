"""Matrix multiplication by the fastest kernel for each shape. Only large fp32 weights on an x86 CPU have a choice."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn

from nemo_rl import env_vars
from nemo_rl.kernels import cpu
from nemo_rl.kernels.proof import proves_itself

# torch 2.13 sends fp32 products to MKL, which is slower than our kernel on an AMD CPU with AVX-512.
ALL_SHAPES = cpu.VECTORS == "AVX512" and "AMD" in cpu.CAPABILITIES.get("cpu_name", "")
# With a smaller weight, the set-up of a call costs more than it saves.
SMALLEST_WEIGHT = 2**16
FEW_ROWS = range(3, 65)
_TILE_ROWS = 6
# With a shorter side, splitting the operands into bf16 terms costs more than AMX saves.
SHORTEST_AMX_SIDE = 65
# The AMX kernel splits its right operand up front, but overlaps the splitting of its left one with the arithmetic. So
# with fewer rows than this, the weight goes on the left.
_AMX_FEW_ROWS = 256


def _suits_own_kernels(weight: Tensor, *others: Tensor) -> bool:
    return weight.numel() >= SMALLEST_WEIGHT and len(weight) >= _TILE_ROWS and cpu.takes(weight, *others)


def _operands(a: Tensor, b: Tensor, c: Tensor) -> tuple[list[int], int, int, int]:
    """Return a kernel's arguments for c[m, n] = a[m, k] · b[k, n]: the addresses and strides, then m, n and k."""
    (m, k), n = a.shape, c.shape[1]
    assert b.shape == (k, n) and len(c) == m >= _TILE_ROWS, (a.shape, b.shape, c.shape)
    return [number for x in (a, b, c) for number in (x.data_ptr(), *x.stride())], m, n, k


def _multiply(a: Tensor, b: Tensor, c: Tensor, add: bool = False) -> None:
    cpu.call("multiply", *_operands(a, b, c), int(add))


def _multiply_on_amx(a: Tensor, b: Tensor, c: Tensor, add: bool = False) -> None:
    if len(a) < min(_AMX_FEW_ROWS, b.shape[1]):
        a, b, c = b.T, a.T, c.T
    if cpu.call_in(cpu.amx_kernel(), "multiply_on_amx", *_operands(a, b, c), int(add)):
        raise MemoryError("a thread could not allocate 2 MiB for a matrix product")


def _suits_amx(*matrices: Tensor) -> bool:
    return all(min(x.shape) >= SHORTEST_AMX_SIDE and 1 in x.stride() for x in matrices) and amx_works()


@cache
def amx_works() -> bool:
    """Whether this CPU has AMX, the user allows it, and a trial shows that its products are as accurate as fp32's."""

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        draw = torch.Generator().manual_seed(0)
        a, b, c = (torch.randn(500, 500, generator=draw, dtype=torch.float32, device="cpu") for _ in range(3))
        for left, right in ((a, b.T), (a.T, b), (a[:70], b.bfloat16().float())):
            _multiply_on_amx(left, right, total := c[: len(left)].clone(), add=True)
            yield total, c[: len(left)] + left.double() @ right.double()

    if env_vars.disable_amx() or not cpu.amx_kernel():
        return False
    # Rounding gives 2e-7, and leaving out any one of the six partial products gives at least 2e-6.
    return proves_itself("the matrix product on AMX", "NRL_DISABLE_AMX=1", results, limit=1e-6)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` outside autograd."""
    if _suits_own_kernels(weight, x) and x.shape[-1] == weight.shape[1]:
        rows = x.reshape(-1, x.shape[-1])
        few = len(rows) in FEW_ROWS and weight.is_contiguous()
        if few or (ALL_SHAPES and len(rows) >= _TILE_ROWS) or _suits_amx(rows, weight):
            output = x.new_empty(*x.shape[:-1], len(weight))
            if few:  # BLAS copies the weight into panels, which here costs as much as the arithmetic. This copies x.
                _multiply(weight, rows.T, output.view(len(rows), -1).T)
            else:
                (_multiply if ALL_SHAPES else _multiply_on_amx)(rows, weight.T, output.view(len(rows), -1))
            return output if bias is None else output.add_(bias)
    return nn.functional.linear(x, weight, bias)


def add_outer(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to the [a, b] `total` in place, for [tokens, a] and [tokens, b], with no full temporary."""
    if ALL_SHAPES and _suits_own_kernels(total, left, right):
        _multiply(left.T, right, total, add=True)
    elif _suits_own_kernels(total, left, right) and _suits_amx(total, left, right):
        _multiply_on_amx(left.T, right, total, add=True)
    elif total.dtype == left.dtype:
        total.addmm_(left.T, right)
    else:
        for part, columns in zip(total.split(8192), left.split(8192, dim=1), strict=True):
            part += columns.T @ right
