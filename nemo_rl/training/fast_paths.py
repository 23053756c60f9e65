"""Where the trainer's fast paths apply, and how ranks agree on whether one has passed its trial."""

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
