"""Holds a fast path to the plain one on a small input, before a run relies on it."""

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from nemo_rl.errors import one_line

logger = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The relative error that rounding explains, by the precision of the computation. A wrong kernel is off by about 1."""


def proves_itself(name: str, off: str, results: Callable[[], Iterable[tuple[Tensor, Tensor]]], limit: float) -> bool:
    """Whether a fast path may be used. If it differs from the plain path or raises, a warning says so.

    Args:
        name: what the warning calls the fast path, such as "the engine's CUDA graphs".
        off: the override that turns it off, such as `policy.generation.builtin_cfg.enforce_eager=true`.
        results: runs both paths, and gives pairs of a fast result and the plain one.
        limit: the largest norm of a pair's difference, as a share of the plain result's norm.
    """
    try:
        errors = [_relative_error(fast, plain) for fast, plain in results()]
        if (wrong := next((error for error in errors if not error <= limit), None)) is None:
            return True
        finding = f"gave a result that is off by {wrong:.2g} of its size, where rounding explains {limit:g}"
    except Exception as error:  # compilers and drivers raise many unrelated kinds
        finding = f"failed with {type(error).__name__}: {one_line(str(error), 300)}"
    logger.warning(
        "In a trial at the start, %s %s. The run goes on with the plain path, which is slower. %s skips the trial.",
        *(name, finding, off),
    )
    return False


def _relative_error(fast: Tensor, plain: Tensor) -> float:
    difference = (fast.detach().double() - plain.detach().double()).norm()
    return float(difference / plain.detach().double().norm().clamp(min=1e-30))
