"""Public datasets by name. Each says where it lives and how its columns become those of a usual layout."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from nemo_rl.data.readers.rows import Row


@dataclass(frozen=True)
class NamedSet:
    name: str
    hub: str | None = None
    subset: str | None = None
    train: str = "train"
    validation: str | None = None
    """The split to validate on, if it has one."""
    env_name: str = "math"
    columns: tuple[str, ...] = ()
    """The columns that `adapt` needs."""
    adapt: Callable[[Row, str], Row] | None = None
    """Given a row and the kind of example wanted, the columns to add to it."""
    prompt: str | None = None
    answer: str | None = None
    reply: str | None = None
    """The columns of the prompt, of the answer that a reward checks, and of the reply that SFT learns."""
    distinctive: bool = False
    """Whether `columns` are enough to recognise a file of it."""
    generate: Callable[[], list[Row]] | None = None
    aliases: tuple[str, ...] = ()


def _arithmetic() -> list[Row]:
    return [{"question": f"What is {a} plus {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]


SETS = (
    NamedSet("arithmetic", env_name="arithmetic", generate=_arithmetic),
    NamedSet("GSM8K", "openai/gsm8k", "main", validation="test"),
)


def find_set(name: str) -> NamedSet | None:
    """Case and punctuation do not count, and a set's Hub name stands for it too."""
    return next((s for s in SETS if squash(name) in map(squash, (s.name, s.hub or s.name, *s.aliases))), None)


def squash(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
