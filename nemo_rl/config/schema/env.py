"""`env.<name>`."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from nemo_rl.config.schema.base import Section

_WEEK = 7 * 24 * 3600


class EnvConfig(Section):
    reward_function: str | None = None
    """`fn(prompts, completions, **columns) -> list[float | None]`, by dotted path or `file.py:name`."""
    reward_input: Literal["messages", "text"] = "messages"
    """Whether `reward_function` gets each prompt and completion as a list of messages or as a string."""
    class_path: str | None = None
    """An `EnvironmentInterface`, by dotted path or `file.py:name`."""
    cfg: dict[str, Any] = Field(default_factory=dict)
    """The argument of that class's constructor."""
    num_workers: PositiveInt | None = None
    """The most scorer processes, and never more than the cores. By default, 8 for `math` and 1 for a user's code."""
    timeout_seconds: float | None = Field(default=None, gt=0, le=_WEEK)
    """When a scorer process is killed. By default, 10 for one reply in `math` and 600 for one call of a user's code."""
    startup_timeout_seconds: float = Field(default=300, gt=0, le=_WEEK)
    """How long a scorer process may take to import and construct its scorer."""
