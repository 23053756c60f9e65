"""CUDA graphs of the decode step, which replace its hundreds of launches by one."""

from collections.abc import Callable, Hashable

import torch


def padded(samples: int) -> int:
    """The batch size of the graph that serves this many samples."""
    step = 8 if samples <= 32 else 32 if samples <= 256 else 64
    return -(-samples // step) * step


class CudaGraphs:
    """Runs functions that read and write only tensors which stay where they are. Their graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.clear()

    def clear(self) -> None:
        """Drop the graphs and their memory."""
        self._graphs: dict[tuple[int, Hashable], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, rows: int, kind: Hashable, step: Callable[[], None]) -> None:
        """Run `step` once. Steps with the same `rows` and `kind` must issue the same operators on the same tensors."""
        if (key := (rows, kind)) in self._graphs:
            return self._graphs[key].replay()
        if rows > max((own for own, _ in self._graphs), default=rows):
            self.clear()  # a graph can reuse the blocks of a larger one, but not those of smaller ones
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            step()  # this is the call's step, and it compiles the kernels; capturing runs nothing
        current.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog and a checkpoint's writer, may use CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        self._graphs[key] = graph
