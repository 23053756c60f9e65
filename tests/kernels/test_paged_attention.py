"""The plain reference and the CPU's kernel, against dense attention."""

import pytest
import torch

from nemo_rl.kernels import cpu, paged_attention
from nemo_rl.kernels.cpu import paged_attention as paged_cpu
from tests.kernels.paged import SHAPES, Case


@pytest.mark.parametrize(
    ("module", "shape"),
    [*((paged_attention, shape) for shape in SHAPES), (paged_cpu, "grouped"), (paged_cpu, "window")],
)
def test_attention_over_pages_equals_dense_attention(module, shape, monkeypatch):
    if module is paged_cpu and not cpu.kernels():
        pytest.skip("this CPU has no kernels")
    monkeypatch.setattr(paged_attention, "_KEYS_AT_ONCE", 40)
    case = Case(SHAPES[shape], "cpu")
    for batch, tokens in (case.prefill(), case.decode()):
        paged_attention.store(*case.new_keys(tokens), case.cache, batch)
        result = module.attend(case.queries(tokens), case.cache, batch, case.scale, case.softcap)
        torch.testing.assert_close(result, case.expected(tokens), rtol=0, atol=1e-5)
