"""Post-training for language models, with the same numbers from a laptop CPU to a cluster."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.api import (
        RunError,
        RunFolder,
        UserError,
        check,
        evaluate,
        export,
        recipes,
        report,
        start,
        sweep,
        train,
    )

__all__ = [
    "RunError",
    "RunFolder",
    "UserError",
    "check",
    "evaluate",
    "export",
    "recipes",
    "report",
    "start",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """On first use, since every worker and scorer imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module 'nemo_rl' has no attribute '{name}'")
    return getattr(importlib.import_module("nemo_rl.api"), name)
