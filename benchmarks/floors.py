"""The least time that a device needs to decode, from a model's shape and the rates that the device reaches."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from operator import eq
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Rates:
    """What a device reaches when it has nothing else to do."""

    device: str
    copy: float
    """Bytes a second. A copied byte counts twice, since it is read and written."""
    matrix: float
    """Floating-point operations a second."""
    number_bytes: int
    """The size of a weight, key or value in the precision that was measured."""


def measure_rates(gpu: bool) -> Rates:
    """Measure a GPU in bf16, or a CPU in fp32."""
    import torch

    device, dtype, side, copied = ("cuda", torch.bfloat16, 8192, 2**30) if gpu else ("cpu", torch.float32, 512, 2**27)

    def seconds(work: Callable[[], object], repeats: int = 4) -> float:
        times = []
        for _ in range(9):
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - start) / repeats)
        return median(times)

    source, target = torch.ones(2, copied, dtype=torch.uint8, device=device)
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    copy, matrix = 2 * copied / seconds(lambda: target.copy_(source)), 2 * side**3 / seconds(lambda: left @ right.T)
    return Rates(torch.cuda.get_device_name() if gpu else "a CPU", copy, matrix, dtype.itemsize)


def decode_step_floor(shape: dict[str, Any], rates: Rates, samples: int, cached_tokens: int) -> float:
    """The seconds that one more token of `samples` samples must take, for a model of Llama's kind.

    That is the larger of reading the weights and multiplying by them, plus reading the cache. Of the embedding only a
    row is read for each sample, so it is left out unless it is also the head.
    """
    hidden, heads, layers = shape["hidden_size"], shape["num_attention_heads"], shape["num_hidden_layers"]
    head_size = shape.get("head_dim", hidden // heads)
    queries, keys = heads * head_size, shape["num_key_value_heads"] * head_size
    weights = hidden * (layers * (2 * queries + 2 * keys + 3 * shape["intermediate_size"]) + shape["vocab_size"])
    reading, multiplying = weights * rates.number_bytes / rates.copy, 2 * weights * samples / rates.matrix
    return max(reading, multiplying) + cached_tokens * layers * 2 * keys * rates.number_bytes / rates.copy


def decode_floors(
    shape: dict[str, Any], rates: Rates, prompts: Sequence[list[int]], lengths: Sequence[list[int]]
) -> list[float]:
    """The floor of each decode step, when all samples start together. Each prompt has a list of samples' `lengths`.

    A sample's first token comes from the prefill. Tokens with which several samples begin are counted once.
    """

    @cache
    def prompt_tokens(groups: tuple[int, ...]) -> int:
        ordered = sorted(prompts[group] for group in groups)
        repeated = sum(sum(takewhile(bool, map(eq, *pair))) for pair in pairwise(ordered))
        return sum(map(len, ordered)) - repeated

    floors = []
    for step in range(1, max(map(max, lengths))):
        running = [sum(length > step for length in group) for group in lengths]
        shared = prompt_tokens(tuple(group for group, count in enumerate(running) if count))
        floors.append(decode_step_floor(shape, rates, sum(running), shared + step * sum(running)))
    return floors
