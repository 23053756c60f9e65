"""Batch and cache sizes that a run derives from an accelerator's free memory, and stores in its checkpoints.

They decide how work is batched, and so how floating-point results are rounded. A resumed run therefore reuses them on
the same kind of device, and derives them again on another.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

_FILE = "sizes.json"


def device_kind(device: torch.device) -> str:
    """The accelerator's model and its memory, such as `NVIDIA H100 80GB HBM3, 79 GiB`."""
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"


def free_bytes(device: torch.device) -> int:
    """The bytes that this process can still allocate on an accelerator, counting torch's cached blocks as free."""
    module = torch.get_device_module(device)
    module.empty_cache()
    return module.mem_get_info(device)[0]


@dataclass
class Sizes:
    """The sizes by name in `values`, and in `device` the `device_kind` of the device that they were chosen on."""

    device: str
    values: dict[str, int]

    def write(self, folder: Path) -> None:
        if self.values:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _FILE).write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read the sizes from a checkpoint's folder. Returns None if it has none, as after a run on a CPU."""
        return cls(**json.loads((folder / _FILE).read_text())) if (folder / _FILE).exists() else None
