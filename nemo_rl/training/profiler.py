"""Measures a worker's matmul throughput, and records profiles of its steps."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from nemo_rl.cluster.interface import Rank
from nemo_rl.config.schema.profile import ProfileConfig
from nemo_rl.kernels.matmul import product
from nemo_rl.models.loading import compute_dtype


def matmul_rate(device: torch.device, dtype: torch.dtype, tries: int = 5) -> float:
    """Measure the median FLOP/s of a few matmuls that are large enough to saturate the device."""
    rows, inputs, outputs = (600, 576, 1536) if device.type == "cpu" else (4096, 4096, 4096)
    x, weight = (torch.linspace(-1, 1, size * inputs, device=device).sin().view(size, -1) for size in (rows, outputs))
    x, weight, seconds = x.to(dtype), weight.to(dtype), []
    for _ in range(1 + tries):
        start = time.perf_counter()
        product(x, weight)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * inputs * outputs / sorted(seconds[1:])[tries // 2]


class WorkerProfiler:
    """Runs on each worker, where it measures the device and records the traces and memory snapshots of `config`."""

    def __init__(self, rank: Rank, config: ProfileConfig) -> None:
        self._rank, self._config, self._recording = rank, config, ExitStack()

    def rate(self, precision: str) -> float:
        return matmul_rate(self._rank.device, compute_dtype(precision, self._rank.device))

    def start(self, stem: Path) -> None:
        """Record until `stop`, into files whose names begin with `stem`."""
        config, later, name = self._config, self._recording.callback, f"{stem}_rank{self._rank.index}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        if config.memory and self._rank.device.type == "cuda":
            torch.cuda.memory._record_memory_history(max_entries=1_000_000)
            later(torch.cuda.memory._record_memory_history, None)
            later(torch.cuda.memory._dump_snapshot, f"{name}.memory.pickle")
        if config.trace == "torch":
            profiler = torch.profiler.profile(record_shapes=True, profile_memory=config.memory)
            later(profiler.export_chrome_trace, f"{name}.trace.json.gz")
            self._recording.enter_context(profiler)
        elif config.trace == "nsight":
            self._recording.enter_context(torch.cuda.profiler.profile())
            self._recording.enter_context(torch.autograd.profiler.emit_nvtx())

    def stop(self) -> None:
        self._recording.close()
