"""What a sandbox does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nemo_rl.config.schema.env import SandboxConfig

MB = 1 << 20


@dataclass(frozen=True)
class Outcome:
    ok: bool
    """Whether the program exited with status 0, within every limit."""
    stdout: str = ""
    stderr: str = ""


class SandboxError(Exception):
    """The sandbox failed, so nothing is known about the program."""


class Sandbox(ABC):
    """Named by `env.code.sandbox.backend`. Each scorer process makes one, and runs one program at a time in it."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config

    @abstractmethod
    def run(self, program: str, stdin: str, seconds: float) -> Outcome:
        """Run Python source as a script, for at most `seconds`. Nothing of one run may reach the next."""
