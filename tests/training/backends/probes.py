"""Factories that run on Megatron's workers, whose environment has no pytest."""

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


def modules(rank):
    return SimpleNamespace(has=sys.modules.__contains__)
