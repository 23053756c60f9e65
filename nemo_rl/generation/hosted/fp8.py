"""Quantises a refit's matrices to FP8 in blocks, in the form of DeepSeek-V3's checkpoints."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 128
"""The side of a square of weights that share a scale."""
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_BATCH_ELEMENTS = 1 << 26


def quantize(weight: Tensor, pow2: bool) -> tuple[Tensor, Tensor]:
    """Return the E4M3 values of `[..., rows, columns]`, and for each block the fp32 scale that multiplies them.

    A scale takes its block's largest weight to the largest value. With `pow2`, it is rounded up to a power of two.
    """
    blocks = weight.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True).float().clamp(min=1e-20) / _LARGEST
    scales = scales.log2().ceil().exp2() if pow2 else scales
    return (blocks / scales).to(torch.float8_e4m3fn).reshape(weight.shape), scales.squeeze((-3, -1))


@dataclass(frozen=True)
class FP8Weights:
    """The tensors that an engine holds in FP8, by their `keys` in the model's files, and their total of `elements`."""

    keys: frozenset[str]
    elements: int
    pow2: bool

    def convert(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Quantise those of a bucket's tensors. Each is followed by its scales, so that a layer arrives in one go."""
        alike, converted = defaultdict(list), {key: {key: tensor} for key, tensor in stored.items()}
        for key in filter(self.keys.__contains__, stored):
            alike[stored[key].shape, stored[key].dtype].append(key)
        for (shape, _), keys in alike.items():  # one expert at a time, a GPU would wait for the launches
            for batch in itertools.batched(keys, max(1, _BATCH_ELEMENTS // shape.numel())):
                stacked = torch.stack([stored[key].detach() for key in batch])
                for key, values, scales in zip(batch, *quantize(stacked, self.pow2), strict=True):
                    converted[key] = {key: values, f"{key}_scale_inv": scales}
        return {key: tensor for parts in converted.values() for key, tensor in parts.items()}
