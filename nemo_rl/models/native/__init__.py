"""Two small pieces of compiled code that make a CPU faster. They are built on first use, and neither is required."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from nemo_rl import env_vars

logger = logging.getLogger(__name__)


@cache
def few_rows_kernel() -> Callable[..., None] | None:
    wide = ["-mavx512f"] * (torch.backends.cpu.get_cpu_capability() == "AVX512")
    flags = ["-mavx2", "-mfma", *wide, "-ffp-contract=fast", "-fopenmp"]
    if library := _load("few_rows.c", "CC", "cc", flags, "generation is slower"):
        library.few_rows.argtypes, library.few_rows.restype = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 4, None
        return library.few_rows
    return None


@cache
def reuse_memory() -> None:
    """From now on, this process keeps the memory that tensors have freed for the next ones."""
    if platform.machine() != "x86_64":  # elsewhere, torch does not allocate through glibc
        return
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    if library := _load("allocator.cpp", "CXX", "c++", flags, "training takes more time and memory"):
        library.install()


def _load(name: str, variable: str, default: str, flags: list[str], cost: str) -> ctypes.CDLL | None:
    source, compiler = Path(__file__).with_name(name), os.environ.get(variable) or default
    key = repr((source.read_text(), compiler, flags, torch.__version__, platform.libc_ver()))
    built = env_vars.cache_dir() / "native" / f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    try:
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:  # other workers may be building it too
                command = [*shlex.split(compiler), "-O2", "-shared", "-fPIC", source, *flags, "-o", "built.so"]
                subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=120)
                Path(folder, "built.so").replace(built)
        return ctypes.CDLL(str(built))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        logger.warning(
            "`%s` could not build %s in %s (%s), so %s on this CPU. Install GCC, or name a compiler in %s.",
            *(compiler, name, built.parent, reason, cost, variable),
        )
        return None
