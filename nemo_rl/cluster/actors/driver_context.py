"""The state that a worker copies from the driver, so that paths, imports and settings mean the same on both."""

import os
import sys
from dataclasses import dataclass
from typing import Self

from nemo_rl import env_vars

INSTALLATION = tuple(os.path.join(prefix, sys.platlibdir, "python") for prefix in (sys.prefix, sys.base_prefix))
"""The path prefixes of the standard library and of installed packages."""
_LIBRARY_PREFIXES = ("HF_", "NCCL_", "TORCH_", "PYTORCH_")


@dataclass(frozen=True)
class DriverContext:
    """The driver's working folder, import path and forwarded environment variables. They are sent with every call."""

    folder: str
    import_path: list[str]
    variables: dict[str, str]

    @classmethod
    def here(cls) -> Self:
        """Capture the context of this process."""
        # A worker has its own installed packages, and a network interface's name belongs to its node.
        path = [os.path.abspath(entry) for entry in sys.path if not entry.startswith(INSTALLATION)]
        names = [name for name in os.environ if name.startswith(_LIBRARY_PREFIXES) and not name.endswith("_IFNAME")]
        return cls(os.getcwd(), path, {name: os.environ[name] for name in names} | env_vars.forwarded())

    def adopt(self) -> None:
        """Apply the context to this process. A working folder that does not exist on this node is ignored."""
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]
        for name in env_vars.forwarded().keys() - self.variables.keys():
            del os.environ[name]
        os.environ.update(self.variables)
