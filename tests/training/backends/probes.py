"""Factories that run on Megatron's workers, whose environment has no pytest."""

import copy
import sys
from types import SimpleNamespace

from nemo_rl.training.registry import MEGATRON


def with_bridge_export(rank, spec):
    """A worker that also answers with what Megatron-Bridge's own conversion makes of its model."""
    worker = MEGATRON.worker(rank, spec)
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(spec.policy.model_name)
    worker.converted = lambda: {
        name: value.detach() for name, value in bridge.export_hf_weights([worker.module], cpu=True, show_progress=False)
    }
    return worker


def with_weight_caches(rank, spec):
    """A worker whose linear layers keep a copy of their weight by the rule that Transformer Engine's follow in FP8.

    `stale` gives, for each call of such a layer, whether that copy was out of date.
    """
    worker = MEGATRON.worker(rank, spec)
    model, stale = worker.module, []
    model.config = copy.copy(model.config)  # the layers' own stays as it is, since a CPU has no FP8
    model.config.fp8 = "e4m3"
    layers = [module for name, module in model.named_modules() if name.endswith("linear_fc2")]

    def multiply(layer, _):
        if layer.is_first_microbatch or not layer._fp8_workspaces:
            layer._fp8_workspaces["weight"] = layer.weight.detach().clone()
        layer.is_first_microbatch = False
        stale.append(not layer._fp8_workspaces["weight"].equal(layer.weight))

    for layer in layers:
        layer.is_first_microbatch, layer._fp8_workspaces = True, {}
        layer.register_forward_pre_hook(multiply)
    worker.stale = lambda: stale
    worker.copies = lambda: sum(len(layer._fp8_workspaces) for layer in layers)
    return worker


def modules(rank):
    return SimpleNamespace(has=sys.modules.__contains__)
