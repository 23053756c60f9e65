import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.models import native, products

pytestmark = pytest.mark.skipif(
    native.VECTORS not in ("AVX2", "AVX512") or not shutil.which("cc"), reason="needs AVX2 and a C compiler"
)


@given(rows=st.integers(3, 64), outputs=st.integers(6, 40), inputs=st.integers(1, 40), threads=st.integers(1, 3))
def test_the_kernel_for_few_rows_equals_a_product_in_float64(rows, outputs, inputs, threads):
    draw = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=draw) for shape in [(inputs, 1, rows), (outputs, inputs), outputs])
    x, expected = x.permute(2, 1, 0), x.permute(2, 1, 0).double() @ weight.double().T + bias
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "SMALLEST_WEIGHT", 1)
        patch.setattr(products, "ONEDNN", False)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.delattr(torch.nn.functional, "linear")
        torch.testing.assert_close(products.product(x, weight, bias), expected.float())


def test_a_missing_compiler_is_announced_once_and_torch_stands_in(monkeypatch, caplog, request):
    monkeypatch.setenv("CC", "no-such-compiler")
    native.kernels.cache_clear()
    request.addfinalizer(native.kernels.cache_clear)
    for _ in range(2):
        assert products.product(torch.ones(8, 256), torch.ones(256, 256)).eq(256).all()
    assert caplog.text.count("`no-such-compiler` could not build the kernels") == 1
