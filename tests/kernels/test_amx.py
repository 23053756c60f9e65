"""The fp32 product on AMX, against float64 and against torch's own fp32 product."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.kernels import cpu, matmul
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.kernels.test_matmul import matrix
from tests.training import oracle

pytestmark = pytest.mark.skipif(
    not (cpu.VECTORS == "AVX512" and cpu.CAPABILITIES.get("amx_bf16") and shutil.which("cc")),
    reason="needs a CPU with AMX and a C compiler",
)

# Around a tile and a square, around the rows at which the operands change places, and around a block's depth and width.
SIZES = st.integers(6, 70) | st.integers(250, 262) | st.integers(378, 390) | st.integers(510, 790)
LAYOUTS = st.sampled_from(["plain", "sliced", "transposed"])


@contextmanager
def only_amx(threads=2):
    assert matmul.amx_works()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SMALLEST_WEIGHT": 1, "SHORTEST_AMX_SIDE": 1, "FEW_ROWS": ()}.items():
            patch.setattr(matmul, name, value)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.delattr(torch.nn.functional, "linear")
        patch.setattr(torch.Tensor, "addmm_", None)
        yield


@pytest.fixture
def first_use():
    """As in a process that has multiplied nothing yet."""
    caches = cpu.amx_kernel, matmul.amx_works
    for own in caches:
        own.cache_clear()
    yield
    for own in caches:
        own.cache_clear()


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def equals_torchs_product():
    x, weight = draw(300, 300), draw(300, 300, seed=1)
    return torch.equal(matmul.product(x, weight), torch.nn.functional.linear(x, weight))


@settings(max_examples=80)
@given(m=SIZES, n=SIZES, k=SIZES | st.just(1), layouts=st.tuples(*[LAYOUTS] * 3), threads=st.integers(1, 5))
def test_whole_numbers_are_multiplied_exactly_in_any_layout(m, n, k, layouts, threads):
    x, weight, total = map(matrix, (m, n, m), (k, k, n), layouts)
    exact, before, bias = x.double() @ weight.double().T, total.clone(), torch.arange(n).float()
    with only_amx(threads):
        assert torch.equal(matmul.product(x[:, None], weight, bias)[:, 0].double(), exact + bias)
        matmul.add_outer(total, x.T, weight.T)
    assert torch.equal(total.double(), before + exact)
    if total._base is not None:
        assert total._base.isfinite().sum() == m * n, "nothing is written outside it"


def test_the_three_terms_hold_every_bit_of_a_number():
    x = draw(300, 300) * torch.logspace(-25, 30, 300)
    with only_amx():
        assert torch.equal(matmul.product(x, torch.eye(300)), x)
        assert torch.equal(matmul.product(torch.eye(300), x), x.T)


OPERANDS = {
    "normal": lambda x: x,
    "heavy-tailed": lambda x: x * (2 * x.flip(1)).exp(),
    "tiny": lambda x: x * 1e-12,
    "from bf16": lambda x: x.bfloat16().float(),
    "partly from bf16": lambda x: torch.where(x > 3, x, x.bfloat16().float()),
}


@pytest.mark.parametrize("depth", [576, 8192])
@pytest.mark.parametrize(
    ("of_x", "of_weight"), [*((kind, kind) for kind in OPERANDS), ("normal", "from bf16"), ("from bf16", "normal")]
)
def test_the_error_is_no_larger_than_that_of_torchs_fp32(of_x, of_weight, depth):
    x, weight = OPERANDS[of_x](draw(300, depth)), OPERANDS[of_weight](draw(200, depth, seed=1))
    exact, plain = x.double() @ weight.double().T, x @ weight.T
    with only_amx():
        ours = matmul.product(x, weight)
    assert (ours - exact).norm() <= (plain - exact).norm()


def test_a_long_sum_of_one_sign_shows_no_bias():
    """Here torch's error is as small as ours, or smaller when its threads divide the sum, so the bound is absolute."""
    x, weight = draw(300, 8192).abs(), draw(200, 8192, seed=1).abs()
    with only_amx():
        errors = matmul.product(x, weight) / (x.double() @ weight.double().T) - 1
    assert errors.std() < 2**-23 and errors.mean().abs() < 2**-26


@pytest.mark.parametrize("bits", [0x7F800000, 0xFF800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
@pytest.mark.parametrize("other", [torch.zeros(300, 100), draw(300, 100)], ids=["zeros", "normal"])
def test_inf_and_nan_spoil_their_own_row_or_column_and_no_other(bits, other):
    x = torch.ones(300, 100)
    x.view(torch.uint32)[41, 77] = bits
    spoilt = (torch.arange(300) == 41)[:, None].expand(300, 300)
    with only_amx():
        assert torch.equal(~matmul.product(x, other).isfinite(), spoilt)
        assert torch.equal(~matmul.product(other, x).isfinite(), spoilt.T)


def test_the_result_depends_on_neither_the_threads_nor_other_callers():
    x, weight = draw(700, 900), draw(1100, 900, seed=1)
    with only_amx(1):
        alone = matmul.product(x, weight)
    with only_amx(3), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: torch.equal(matmul.product(x, weight), alone), range(6)))


def test_a_model_has_the_gradients_of_transformers(tiny_model, monkeypatch):
    assert matmul.amx_works()
    for name, value in {"SMALLEST_WEIGHT": 1, "SHORTEST_AMX_SIDE": 6, "FEW_ROWS": ()}.items():
        monkeypatch.setattr(matmul, name, value)
    shapes, kernel = set(), matmul._multiply_on_amx
    monkeypatch.setattr(matmul, "_multiply_on_amx", lambda *a, **k: shapes.add(a[1].shape) or kernel(*a, **k))
    model = tiny.plain(folder := tiny_model("llama", **tiny.WIDE))
    batch, loss, expected = oracle.task("grpo", model)
    (trainer := build_trainer(oracle.policy_config(folder), LocalGroup("cpu"))).backward(batch, loss)
    expected, hidden = oracle.gradients(model, expected(model, batch)), model.config.hidden_size
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 1e-5
    assert {(hidden, tiny.VOCABULARY), (tiny.VOCABULARY, hidden)} <= shapes


def test_the_variable_turns_it_off(first_use, monkeypatch):
    assert not equals_torchs_product()
    matmul.amx_works.cache_clear()
    monkeypatch.setenv("NRL_DISABLE_AMX", "1")
    assert equals_torchs_product()


def test_a_kernel_that_loses_the_low_terms_is_announced_and_torch_stands_in(first_use, monkeypatch, caplog):
    def two_terms(x):
        return x.bfloat16().float() + (x - x.bfloat16()).bfloat16()

    kernel = matmul._multiply_on_amx
    monkeypatch.setattr(matmul, "_multiply_on_amx", lambda a, *rest, **k: kernel(two_terms(a), *rest, **k))
    assert equals_torchs_product() and equals_torchs_product()
    assert caplog.text.count("NRL_DISABLE_AMX=1") == 1


def test_a_compiler_that_cannot_build_it_is_announced_and_torch_stands_in(first_use, monkeypatch, caplog):
    assert cpu.kernels()
    monkeypatch.setenv("CC", "false")
    assert equals_torchs_product()
    assert "`false` could not build the AMX kernel" in caplog.text
