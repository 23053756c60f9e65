"""The `data` section: the training and validation datasets, and how they are tokenised."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from nemo_rl.config.schema.base import Section


class RowsConfig(Section):
    """The keys of a dataset that training and evaluation share."""

    dataset_name: str | None = None
    """A column format, a named set, or a function that returns rows (`file.py:name`). By default, the columns tell."""
    data_path: str | None = None
    """A file, a folder, a glob or a Hub name. For a named set, a local copy."""
    split: str | None = None
    """The split of a folder or a Hub dataset. By default `train`, or for validation, `validation` or `test`."""
    subset: str | None = None
    """The configuration of a Hub dataset, a sub-folder of `data_path`, or the task of `reasoning_gym`."""
    task_config: dict[str, Any] = Field(default_factory=dict)
    """The settings of a `reasoning_gym` task, such as its difficulty."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, UTF-16 or UTF-32, such as `cp1252`."""
    input_key: str | None = None
    """The column that holds the prompt. By default `input`, or another usual name."""
    output_key: str | None = None
    """The column that holds the answer. By default `output`, or another usual name."""
    chat_key: str | None = None
    """The column that holds a whole conversation. By default `messages` or `conversations`."""
    system_key: str | None = None
    """The column that holds the system message. By default `system`, if there is one."""
    tool_key: str | None = None
    """The column that holds the tools' schemas. By default `tools`, if there is one."""
    image_key: str | None = None
    """With `policy.is_vlm`, the column that holds the images. By default `images` or `image`, if there is one."""
    image_folder: str | None = None
    """Where images' relative paths start. By default the data file's folder, and failing that, the current one."""
    prompt_file: str | None = None
    """A text file whose `{}` is replaced by the first user message."""
    system_prompt_file: str | None = None
    """A text file that becomes the system message of rows that have none."""
    env_name: str | None = None
    """The environment that scores this set. By default a named set's own; for validation, training's; else `math`."""
    max_samples: PositiveInt | None = None
    """Use only this many rows, from the start."""
    split_validation_size: NonNegativeFloat = 0
    """A share (under 1) or a number of rows to hold out for validation. Rows with one prompt stay together."""
    seed: int | None = None
    """Decides which rows are held out. By default, the algorithm's seed."""
    repeat: PositiveInt = 1
    """How many times each row counts: its weight in a mix, or its number of tries in validation."""

    @field_validator("split_validation_size")
    @classmethod
    def _share_or_count(cls, size: float) -> float:
        if size >= 1 and size != int(size):
            raise ValueError("must be a share under 1 or a whole number of rows")
        return size


class DatasetConfig(RowsConfig):
    """One dataset under `data.train` or `data.validation`."""

    prompt_key: str | None = None
    """The column that holds a preference pair's prompt. By default `prompt`, or another usual name."""
    chosen_key: str | None = None
    """The column that holds the better reply. By default `chosen`."""
    rejected_key: str | None = None
    """The column that holds the worse reply. By default `rejected`."""
    text_key: str | None = None
    """For SFT on plain text, the column that holds it. By default `text`, if no columns hold a conversation."""
    sample_by: Literal["document", "paragraph", "line"] | None = None
    """What one row of a `.txt` file is. By default the whole file, unless it holds a table."""
    name: str = Field(default="default", pattern=r"^[\w.-]+$")
    """The validation set that these rows, or those held out of them, belong to."""


class DataConfig(Section):
    train: DatasetConfig | list[DatasetConfig] = DatasetConfig()
    """One dataset, or a list to mix."""
    validation: DatasetConfig | list[DatasetConfig] | None = None
    """One dataset or a list. Those with the same `name` are scored together."""
    default: DatasetConfig | None = None
    """Values for the keys that a dataset leaves out."""
    shuffle: bool = True
    """Visit the training rows in a new order in each epoch."""
    max_input_seq_length: PositiveInt | None = None
    """The longest prompt, in tokens; for SFT and preference data, the longest conversation."""
    add_bos: bool | None = None
    """Begin with the BOS token unless the template does. By default, as the tokenizer does if there is no template."""
    add_eos: bool | None = None
    """End a conversation with the EOS token unless the template does. By default, if it ends in no special token."""
    add_generation_prompt: bool = True
    """Count the header of an assistant turn as prompt. If false, it is trained on."""
    step_separator: str = Field(default="\n", min_length=1)
    """What joins a solution's steps, for a process reward model. By default, a line break."""

    @model_validator(mode="after")
    def _apply_default(self) -> Self:
        # Merged here, so that a saved config, which spells out every key, means the same when it is read back.
        if self.default:
            shared = self.default.model_dump(exclude_unset=True)
            self.train = _merged(self.train, shared)
            if self.validation is not None:
                self.validation = _merged(self.validation, shared | {"split_validation_size": 0})
        return self

    def datasets(self, role: str) -> dict[str, DatasetConfig]:
        """Return the datasets of a `role`, `train` or `validation`, by their dotted keys in the recipe."""
        found = getattr(self, role)
        if isinstance(found, list):
            return {f"data.{role}.{index}": config for index, config in enumerate(found)}
        return {} if found is None else {f"data.{role}": found}


def _merged(found: DatasetConfig | list[DatasetConfig], shared: dict) -> DatasetConfig | list[DatasetConfig]:
    def merge(config: DatasetConfig) -> DatasetConfig:
        return config.model_copy(update=shared | config.model_dump(exclude_unset=True))

    return [merge(config) for config in found] if isinstance(found, list) else merge(found)
