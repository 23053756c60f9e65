"""`data`."""

from pydantic import NonNegativeFloat, PositiveInt

from nemo_rl.config.schema.base import Section


class DatasetConfig(Section):
    dataset_name: str | None = None
    """A layout or a named set."""
    data_path: str | None = None
    """Where the rows are. For a named set, a local copy."""
    input_key: str = "input"
    """The column that holds the prompt."""
    output_key: str = "output"
    """The column that holds the answer."""
    prompt_file: str | None = None
    """A text file whose `{}` is replaced by the prompt."""
    system_prompt_file: str | None = None
    """A text file that becomes the system message."""
    env_name: str = "math"
    """The section of `env` that scores this set."""
    split_validation_size: NonNegativeFloat = 0
    """A share (under 1) or a number of rows to hold out for validation."""


class DataConfig(Section):
    train: DatasetConfig = DatasetConfig()
    validation: DatasetConfig | None = None
    default: DatasetConfig | None = None
    shuffle: bool = True
    """Visit the training rows in a new order in each epoch."""
    max_input_seq_length: PositiveInt | None = None
    """The longest prompt, in tokens."""
