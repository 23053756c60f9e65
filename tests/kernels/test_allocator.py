import shutil
import subprocess
import sys

import pytest

# In a process of its own, since an allocator cannot be taken out again.
SCRIPT = """
import psutil, random, torch
from concurrent.futures import ThreadPoolExecutor
from nemo_rl.kernels.cpu import release_memory, reuse_memory

earlier = torch.ones(1 << 18)
reuse_memory()
del earlier
first = torch.empty(300_000).data_ptr()
assert torch.empty(200_000).data_ptr() != first == torch.empty(300_000).data_ptr()
large = torch.empty(12 << 20).fill_(7).data_ptr()
assert (again := torch.empty(11 << 20)).data_ptr() == large and again[5 << 20] == 7, "not cleared by the system"
assert torch.empty(11 << 20).data_ptr() != large
del again
assert torch.ones(13 << 20).sum() == 13 << 20
torch.empty(8 << 20).fill_(7)
assert torch.empty(8 << 20)[5 << 20] == 7

def churn(seed):
    draw, live = random.Random(seed), {}
    for number in range(400):
        tensor = torch.full((draw.choice([0, 5, 20_000, 20_016, 20_100, 1_500_000]),), float(number))
        assert tensor.data_ptr() % 64 == 0
        value, old = live.get(slot := draw.randrange(30), (number, tensor))
        assert old.eq(value).all()
        live[slot] = number, tensor

list(ThreadPoolExecutor(3).map(churn, range(3)))
torch.ones(30 << 20)
before = psutil.Process().memory_info().rss
release_memory()
assert psutil.Process().memory_info().rss < before - (120 << 20)
assert torch.ones(9 << 20).to_mkldnn().to_dense().sum() == 9 << 20
try:
    torch.empty(1 << 50)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_freed_blocks_are_reused_and_no_two_tensors_share_one():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "can't allocate memory" in result.stdout and "could not build" not in result.stderr
