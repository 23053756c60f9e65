"""Hides the differences between kinds of accelerator. torch and Ray are imported only when they are needed."""

import os
from typing import Any

from nemo_rl.cluster import ray_internals


def accelerator() -> str | None:
    """The type of this machine's accelerator, such as `cuda` or a torch plug-in's `npu`, or None if it has none."""
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and found.type != "mps" else None  # Apple's has no collectives


def count(device_type: str) -> int:
    """The number of accelerators of this type on this machine."""
    import torch

    return torch.accelerator.device_count() if accelerator() == device_type else 0


def usable_cpus() -> int:
    """The number of CPUs on which this process may run. macOS has no affinity, so there it is all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_cache(device: Any) -> None:
    """Return the allocator's unused memory to the device, for another process or for blocks of other sizes."""
    if device.type != "cpu":
        import torch

        torch.accelerator.empty_cache()


def ray_resource(device_type: str) -> str:
    """Ray's resource name for a torch device type, such as `GPU` for `cuda`."""
    return "GPU" if device_type in ("cuda", "xpu") else device_type.upper()


def visibility_variable(device_type: str) -> str:
    """The environment variable that lists the devices which a process may see."""
    if device_type in ("cpu", "cuda"):
        return "CUDA_VISIBLE_DEVICES"
    return ray_internals.visibility_variable(ray_resource(device_type))
