"""`env.<name>`."""

from nemo_rl.config.schema.base import Section


class EnvConfig(Section):
    reward_function: str | None = None
    """`fn(prompts, completions, **columns) -> list[float | None]`, by dotted path or `file.py:name`."""
    class_path: str | None = None
    """An `EnvironmentInterface`, by dotted path or `file.py:name`."""
