"""Decides on which devices the trainer tries its fast paths, and lets the ranks agree on a trial's result."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


def apply_on(device: torch.device) -> bool:
    """Whether to try compiled layers, flex attention and the fused head, all of which need Triton."""
    return device.type == "cuda"


def all_agree(passed: bool, device: torch.device, group: ProcessGroup | None = None) -> bool:
    """Whether every rank of `group`, by default every training worker, has `passed`. It is a collective."""
    verdict = torch.tensor(int(passed), device=device)
    dist.all_reduce(verdict, dist.ReduceOp.MIN, group)
    return bool(verdict)
