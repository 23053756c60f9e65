"""Plain torch replacements for what SGLang 0.5's wheel lacks on a CPU, for debugging and rehearsal.

Import this module before SGLang. A CUDA run never imports it. The scheduler, the cache, the models and the sampler are
SGLang's own.
"""

import importlib.machinery
import os
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.generation.engine import Launch


def options(launch: Launch) -> dict[str, Any]:
    """Return the server arguments for a CPU, and bind each rank to a core if there are several ranks."""
    size, cores = launch.options["tp_size"] * launch.options["pp_size"], sorted(os.sched_getaffinity(0))
    if size > 1:  # it would ask for a NUMA node for each rank
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[rank % len(cores)]) for rank in range(size))
    return {
        "device": "cpu",
        "attention_backend": "torch_native",
        "max_total_tokens": max(16384, 2 * launch.max_length),
        "sleep_on_idle": True,
    }


def _missing(name: str) -> Any:
    """Stand in for a kernel of `sgl_kernel` with a function that can be imported, but raises when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU; use the built-in engine")

    return kernel


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _noise(seed: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """The sampler's random bits. They are not SGLang's hash, so a seed draws other tokens here than on a GPU."""
    keys = zip(seed.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(np.stack([np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]))


# The installed kernels cannot be imported without a GPU.
sys.modules["sgl_kernel"] = kernels = types.ModuleType("sgl_kernel")
vars(kernels).update(__getattr__=_missing, __spec__=importlib.machinery.ModuleSpec("sgl_kernel", None))
torch.cuda.synchronize = lambda *_: None  # releasing memory calls it
