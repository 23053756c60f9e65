"""Imports Megatron with the patches that this worker needs. It must run before any module that imports Megatron."""

import gc
import importlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch

from nemo_rl.cluster import progress
from nemo_rl.cluster.quiet import debugging


@cache
def import_megatron(device: torch.device) -> None:
    modules = ["megatron.bridge"]
    if importlib.util.find_spec("transformer_engine") is None:
        modules.insert(0, f"{__package__}.without_te")
    if device.type == "cpu":
        modules.append(f"{__package__}.cpu")
    with nullcontext() if debugging() else _quietly():
        for module in modules:
            importlib.import_module(module)
            progress.tick()
    gc.freeze()  # or each full collection would walk all that the import made


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the import, which prints a traceback for each missing optional package and reconfigures logging."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        root.setLevel(level)
        root.handlers = handlers
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron(\.|$)")
