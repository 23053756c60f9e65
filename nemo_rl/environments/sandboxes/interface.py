"""The interface that a sandbox back end implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nemo_rl.config.schema.env import SandboxConfig

MB = 1 << 20


@dataclass(frozen=True)
class Outcome:
    """The result of running a program in a sandbox."""

    ok: bool
    """Whether the program exited with status 0, within every limit."""
    stdout: str = ""
    stderr: str = ""


class SandboxError(Exception):
    """The sandbox failed, so nothing is known about the program."""


class Sandbox(ABC):
    """The base class of what `env.code.sandbox.backend` names.

    Each scorer process creates one, and runs one program at a time in it.
    """

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config

    @abstractmethod
    def run(self, program: str, stdin: str, seconds: float) -> Outcome:
        """Run Python source as a script for at most `seconds`. No state may carry over from one run to the next."""
