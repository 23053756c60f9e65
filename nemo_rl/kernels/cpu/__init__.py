"""C kernels and an allocator that make a CPU faster. They are compiled on first use, and a run works without them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl import env_vars

logger = logging.getLogger(__name__)

VECTORS = torch.backends.cpu.get_cpu_capability()
CAPABILITIES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
WIDEST = 16
"""The number of floats in the widest SIMD vector. The attention and pointwise kernels need multiples of it."""
_allocators: list[ctypes.CDLL] = []
_PASSED: dict[type, Any] = {int: ctypes.c_long, float: ctypes.c_double, list: lambda v: (ctypes.c_long * len(v))(*v)}


@cache
def kernels() -> ctypes.CDLL | None:
    """Build and load the kernels. Returns None on a CPU without AVX2, or if they cannot be compiled."""
    if VECTORS not in ("AVX2", "AVX512"):
        return None
    flags = ["-mavx2", "-mfma", *["-mavx512f"] * (VECTORS == "AVX512"), "-ffp-contract=fast", "-fopenmp", "-lm"]
    return _load("kernels", "*.c", "CC", "cc", flags, "generation and training are slower")


@cache
def amx_kernel() -> ctypes.CDLL | None:
    """Build and load the matmul for Intel's AMX. It is a library of its own, since older assemblers reject it."""
    if VECTORS != "AVX512" or not CAPABILITIES.get("amx_bf16") or platform.system() != "Linux":
        return None
    library = _load("AMX kernel", "amx/*.c", "CC", "cc", ["-mavx512f", "-fopenmp"], "training is slower")
    if library and library.start():
        logger.warning("Linux does not let this process use the CPU's AMX units, so training is slower.")
        return None
    return library


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels are available and can read these tensors, which must be plain, fp32 and on the CPU."""
    plain = (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors)
    return all(plain) and kernels() is not None


def dense(x: Tensor) -> Tensor:
    """Make a gradient contiguous for a kernel. An asynchronous collective's result has no memory until it is cloned."""
    return x.contiguous() if type(x) is Tensor else x.clone(memory_format=torch.contiguous_format)


def call(name: str, *arguments: Tensor | float | list[int]) -> None:
    """Run a kernel on torch's threads. A tensor is passed as its address, and the rest as longs or a double."""
    call_in(kernels(), name, *arguments)


def call_in(library: ctypes.CDLL | None, name: str, *arguments: Tensor | float | list[int]) -> int:
    """Like `call`, for a kernel in any library. The result is meaningful only if the kernel returns an int."""
    passed = [_PASSED.get(type(value), _address)(value) for value in (*arguments, torch.get_num_threads())]
    return getattr(library, name)(*passed)


def _address(tensor: Tensor) -> ctypes.c_void_p:
    assert type(tensor) in (Tensor, nn.Parameter), type(tensor)
    return ctypes.c_void_p(tensor.data_ptr())


@cache
def reuse_memory() -> None:
    """Install a caching allocator, so that this process reuses freed tensors' memory from now on."""
    if platform.machine() != "x86_64":  # elsewhere, torch does not allocate through glibc
        return
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    if library := _load("allocator", "*.cpp", "CXX", "c++", flags, "training takes more time and memory"):
        library.install()
        _allocators.append(library)


def release_memory() -> None:
    """Give the system the memory that `reuse_memory` has kept."""
    for library in _allocators:
        library.trim()


def _load(name: str, files: str, variable: str, default: str, flags: list[str], cost: str) -> ctypes.CDLL | None:
    here, compiler = Path(__file__).parent, os.environ.get(variable) or default
    units = sorted(here.glob(files))
    sources = [file.read_bytes() for file in (*units, *sorted(here.glob("*.h")))]
    key = hashlib.sha256(repr((sources, compiler, flags, torch.__version__, platform.libc_ver())).encode()).hexdigest()
    built = env_vars.cache_dir() / "native" / f"{name.replace(' ', '-')}-{key[:16]}.so"
    try:
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:  # other workers may be building it too
                command = [*shlex.split(compiler), "-O2", "-shared", "-fPIC", *units, *flags, "-o", "built.so"]
                subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=120)
                Path(folder, "built.so").replace(built)
        return ctypes.CDLL(str(built))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        logger.warning(
            "`%s` could not build the %s in %s (%s), so %s on this CPU. Install GCC, or name a compiler in %s.",
            *(compiler, name, built.parent, reason, cost, variable),
        )
        return None
