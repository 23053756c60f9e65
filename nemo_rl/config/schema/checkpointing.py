"""The `checkpointing` section: when checkpoints are saved, and which are kept."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from nemo_rl.config.schema.base import Section

ExportPrecision = Literal["float32", "bfloat16", "float16"]


class CheckpointingConfig(Section):
    enabled: bool = False
    """Save checkpoints, and resume from the newest when the same command is run again."""
    checkpoint_dir: str = "results/checkpoints"
    """One run's `step_N` folders. With several nodes, it must be on storage that they share."""
    save_period: PositiveInt = 10
    """Save every this many steps, and after the last."""
    keep_top_k: PositiveInt | None = 3
    """Keep this many of the best checkpoints, and always the newest. Null keeps all."""
    metric_name: str | None = Field(default=None, pattern=r"^(train|val):.+")
    """What makes a checkpoint good, such as `val:accuracy` or `train:loss`. By default, being recent."""
    higher_is_better: bool = True
    """False for a loss."""
    save_optimizer: bool = True
    """False saves the weights alone, which with AdamW is a third of the size. A resume then has a fresh optimizer."""
    save_consolidated: bool = False
    """Also write each checkpoint as a Hugging Face folder, in the background."""
    export_precision: ExportPrecision | None = None
    """The dtype of the run's final model, and of `save_consolidated`. By default, float32 for all that was built."""
    export_adapter_only: bool = False
    """With LoRA, write the run's final model as a PEFT adapter, and do not merge it into its base."""
    checkpoint_must_save_by: str | None = None
    """`DD:HH:MM:SS` after the command starts. The run saves and exits when another step might pass it."""
    max_restarts: NonNegativeInt = 0
    """How many times a dead or hung worker restarts the run from its last checkpoint."""

    @field_validator("checkpoint_must_save_by")
    @classmethod
    def _duration(cls, text: str | None) -> str | None:
        if text is not None and not (len(parts := text.split(":")) == 4 and all(map(str.isdecimal, parts))):
            raise ValueError('must be days, hours, minutes and seconds, such as "00:03:45:00"')
        return text

    @property
    def time_limit(self) -> float:
        """`checkpoint_must_save_by` in seconds."""
        if self.checkpoint_must_save_by is None:
            return float("inf")
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
