"""What differs between accelerators, asked of `torch.accelerator` and of Ray. Imports neither up front."""

from typing import Any


def accelerator() -> str | None:
    """This machine's kind, such as `cuda`, or that of an installed plug-in, such as `npu`."""
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and found.type != "mps" else None  # Apple's has no collectives


def count(device_type: str) -> int:
    import torch

    return torch.accelerator.device_count() if accelerator() == device_type else 0


def release_cache(device: Any) -> None:
    """Hand freed memory back, for another process or for blocks of other sizes."""
    if device.type != "cpu":
        import torch

        torch.accelerator.empty_cache()


def ray_resource(device_type: str) -> str:
    return "GPU" if device_type in ("cuda", "xpu") else device_type.upper()


def visibility_variable(device_type: str) -> str:
    """The environment variable that lists the devices which a process may see."""
    if device_type in ("cpu", "cuda"):
        return "CUDA_VISIBLE_DEVICES"
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager: Any = get_accelerator_manager_for_resource(ray_resource(device_type))
    return manager.get_visible_accelerator_ids_env_var()
