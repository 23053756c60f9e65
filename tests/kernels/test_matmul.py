import shutil
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.kernels import cpu, matmul

pytestmark = pytest.mark.skipif(
    cpu.VECTORS not in ("AVX2", "AVX512") or not shutil.which("cc"), reason="needs AVX2 and a C compiler"
)


def sizes(least):
    """Around a vector and a panel, and around a block's width and its depth."""
    return st.integers(least, 70) | st.integers(185, 200) | st.integers(760, 790)


def matrix(rows, columns, layout):
    """Amid NaNs, which a read outside it would bring into the result. Small whole numbers, so that sums are exact."""
    store = torch.full((2 * rows + 2, 2 * columns + 2), torch.nan)
    store = store.T.contiguous().T if layout == "transposed" else store
    step = 2 if layout == "scattered" else 1
    view = store[1::step, 1::step][:rows, :columns]
    view.copy_(torch.randint(-9, 10, view.shape, generator=torch.Generator().manual_seed(rows)))
    return view.contiguous() if layout == "plain" else view


@contextmanager
def only_the_kernel(threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "SMALLEST_WEIGHT", 1)
        patch.setattr(matmul, "ALL_SHAPES", True)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.delattr(torch.nn.functional, "linear")
        patch.setattr(torch.Tensor, "addmm_", None)
        yield


LAYOUTS = st.sampled_from(["plain", "sliced", "transposed", "scattered"])


@settings(max_examples=80)
@given(m=sizes(6), n=sizes(6), k=sizes(1), layouts=st.tuples(*[LAYOUTS] * 3), threads=st.integers(1, 5))
def test_the_kernel_equals_a_product_in_float64(m, n, k, layouts, threads):
    x, weight, total = map(matrix, (m, n, m), (k, k, n), layouts)
    exact, before, bias = x.double() @ weight.double().T, total.clone(), torch.arange(n).float()
    with only_the_kernel(threads):
        assert torch.equal(matmul.product(x[:, None], weight, bias)[:, 0].double(), exact + bias)
        matmul.add_outer(total, x.T, weight.T)
    assert torch.equal(total.double(), before + exact)
    if total._base is not None:
        assert total._base.isfinite().sum() == m * n, "nothing is written outside it"


@pytest.mark.parametrize("rows", [3, 5, 32, 64])
def test_few_rows_take_a_weight_deeper_than_a_block(rows):
    x, weight = matrix(rows, 9300, "plain"), matrix(13, 9300, "plain")
    with only_the_kernel(2):
        assert torch.equal(matmul.product(x, weight).double(), x.double() @ weight.double().T)


def test_a_missing_compiler_is_announced_once_and_torch_stands_in(monkeypatch, caplog, request):
    monkeypatch.setenv("CC", "no-such-compiler")
    cpu.kernels.cache_clear()
    request.addfinalizer(cpu.kernels.cache_clear)
    for _ in range(2):
        assert matmul.product(torch.ones(8, 256), torch.ones(256, 256)).eq(256).all()
    assert caplog.text.count("`no-such-compiler` could not build the kernels") == 1
