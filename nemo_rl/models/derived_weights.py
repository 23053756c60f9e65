"""Runs a module on weights that are computed from its parameters, as experts in NF4 or with adapters are."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

type Derivation = Callable[[Mapping[str, Tensor]], Tensor]
"""Computes a weight from the module's own parameters, by name."""


def derive_weight(module: nn.Module, name: str, derivation: Derivation) -> None:
    """Have the module's `forward` see `derivation`'s result as its weight `name`. Later derivations run first."""
    if "derivations" not in vars(module):
        vars(module)["derivations"] = []
        module.forward = partial(_run, module, module.forward)
    vars(module)["derivations"].insert(0, (name, derivation))


def _run(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The backward pass runs the module again, or every layer would keep a second copy of its weights."""
    stored = dict(module._parameters)  # under EP, this rank's shards, which are here only for now

    def run(*args: Any, **kwargs: Any) -> Any:
        before = dict(module._parameters)
        try:
            module._parameters.update(stored)
            for name, derivation in module.derivations:
                module._parameters[name] = derivation(module._parameters)
            return forward(*args, **kwargs)
        finally:
            module._parameters.update(before)

    # A router's matrix is small, and its replay would not reach a second run.
    again = torch.is_grad_enabled() and any(name != "weight" for name, _ in module.derivations)
    return checkpoint(run, *args, use_reentrant=False, **kwargs) if again else run(*args, **kwargs)
