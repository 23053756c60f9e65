"""The fused head against whole logits in float64: on a GPU, and under Triton's interpreter on a CPU.

The interpreter must be chosen before Triton is imported, so one test runs those of the kernels in a process of its own.
"""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nemo_rl.kernels.cuda import logprobs
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training.heads import fused
from nemo_rl.training.heads.logprobs import Vocabulary

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_device = (lambda test: test) if INTERPRETED else pytest.mark.gpu
SMALLEST_SHARED_MEMORY = 48 << 10  # what every card gives a kernel without being asked for more


def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "the_kernels", __file__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    assert "5 passed" in result.stdout


@on_device
@pytest.mark.parametrize(
    ("size", "chunk", "factor", "softcap", "temperature", "offset"),
    [
        (259, None, 1.0, None, 1.0, 0.0),
        (259, 1, 0.5, 2.0, 0.7, 0.0),  # three blocks, and the last has three columns
        (4500, None, 1.0, None, 0.7, 0.0),  # wider than a kernel's step
        (300, 3, 1.0, None, 1.0, -200.0),  # e^logit is 0 in fp32
    ],
)
def test_the_kernels_give_the_values_and_gradients_of_whole_logits(size, chunk, factor, softcap, temperature, offset):
    draw, tokens = torch.Generator().manual_seed(0), 6
    inputs = [torch.randn(shape, generator=draw).to(DEVICE) for shape in [(tokens, 4), (size, 4), (size,)]]
    inputs[2] += offset
    hidden, weight, bias = (x.requires_grad_() for x in inputs)
    targets = torch.tensor([0, 127, 128, size - 1, size // 2, 5], device=DEVICE)
    vocabulary, head = Vocabulary(size, factor, softcap, chunk), TokenLogprobs(temperature, entropy=True)
    ours = torch.stack([*fused.token_logprobs(*inputs, targets, vocabulary, head).values()]).double()

    logits = torch.nn.functional.linear(hidden, weight, bias).double() * factor
    dense = ((softcap * (logits / softcap).tanh() if softcap else logits) / temperature).log_softmax(1)
    picked = dense[torch.arange(tokens), targets]
    expected = torch.stack([picked, picked, -(dense.exp() * dense).sum(1)])
    tolerance = 1e-4 if offset else 1e-5  # fp32 numbers near 200 are 1.5e-5 apart
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)
    slopes = torch.randn(3, tokens, generator=draw).to(DEVICE)
    gradients = (torch.autograd.grad((x * slopes).sum(), inputs) for x in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


@on_device
def test_the_kernels_pass_their_trial():
    for dtype in [torch.float32, torch.bfloat16][: 1 if INTERPRETED else 2]:  # the interpreter has no bf16
        assert fused.passes_trial(Vocabulary(50, 0.5, 30.0), dtype, torch.device(DEVICE))


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("name", ["_statistics", "_gradient"])
def test_a_kernel_compiles_for_each_gpu_within_its_shared_memory(name, architecture):
    kernel = getattr(logprobs, name)
    for dtype, capped in (("bf16", False), ("fp32", True)):
        constants = {"BLOCK": logprobs.BLOCK} | ({} if capped else {"softcap": None})
        kinds = [f"*{dtype}", "*i64", "*fp32", "i32", "fp32", "fp32" if capped else "constexpr", "fp32", "constexpr"]
        source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": logprobs.WARPS})
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SMALLEST_SHARED_MEMORY


def test_a_block_has_all_the_tokens_and_a_gibibyte_of_logits():
    hidden, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in (16384, 151936))
    assert [block.start for block in fused._blocks(hidden, weight, Vocabulary(151936))] == [*range(0, 151936, 32768)]
