# pyright: reportMissingImports=false
"""Importing this imports Megatron-Bridge 0.8 with a mock in place of Transformer Engine, for workers that lack it."""

import builtins
import importlib
from typing import Any
from unittest import mock

from megatron.core.extensions import transformer_engine as extension

# These modules import Transformer Engine unconditionally, and nothing that we build uses them.
_IMPORTERS = ("lora_layers", "gpt_full_te_layer_autocast_spec", "modeling_muse_glimmer")
_real_import, _absent = builtins.__import__, mock.MagicMock()


def _import(name: str, globals: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    if name.startswith("transformer_engine") and (globals or {}).get("__name__", "").endswith(_IMPORTERS):
        return _absent
    return _real_import(name, globals, *args, **kwargs)


# These are used as base classes, which a mock cannot be.
_absent.TransformerLayer = _absent.LayerNorm = extension.TEDotProductAttention = type("Absent", (), {})
with mock.patch("builtins.__import__", _import):
    importlib.import_module("megatron.bridge")
