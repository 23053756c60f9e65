"""Rows that reasoning-gym makes. It is optional, as it brings matplotlib and fixes the versions of six packages."""

import dataclasses
import difflib
import importlib.util
import warnings

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.readers.rows import BadRow, Row, Rows
from nemo_rl.errors import UserError

REQUIREMENT = "reasoning-gym==0.1.25"
# Row i of a task is made from seed + i, so the splits start far apart.
_SPLITS = {"train": (1, 10_000), "validation": (10**9, 500), "test": (2 * 10**9, 500)}
"""The first seed, and the number of rows unless `max_samples` gives it."""


def why_unavailable() -> str | None:
    if importlib.util.find_spec("reasoning_gym"):
        return None
    return f"reasoning-gym is not installed; run `uv pip install --no-config {REQUIREMENT}`"


class ReasoningRows(Rows):
    """Made when first asked for."""

    def __init__(self, config: DatasetConfig, key: str, split: str) -> None:
        if missing := why_unavailable():
            raise UserError(f"{key}.dataset_name={config.dataset_name}: {missing}")
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            from reasoning_gym.factory import DATASETS, create_dataset  # pyright: ignore[reportMissingImports]

        task, tasks = config.subset or "", sorted(DATASETS.keys() - {"composite"})
        if task not in tasks:
            near = difflib.get_close_matches(task, tasks, 1)
            advice = f"did you mean {near[0]}?" if near else f"use one of {', '.join(tasks)}"
            raise UserError(f"{key}.subset={config.subset} is not a task of reasoning-gym; {advice}")
        if split not in _SPLITS:
            raise UserError(f"{key}.split={split} is not a split of reasoning-gym; use {', '.join(_SPLITS)}")
        known = [field.name for field in dataclasses.fields(DATASETS[task][1]) if field.name != "size"]
        if unknown := sorted(config.task_config.keys() - set(known)):
            raise UserError(f"{key}.task_config.{unknown[0]} is not a setting of {task}; use {', '.join(known)}")
        self._task, self._settings, self._name = task, config.task_config, f"reasoning_gym/{task}[{split}]"
        start, size = _SPLITS[split]
        try:
            seed = start + self._settings.get("seed", 0)
            self._entries = create_dataset(task, **self._settings | {"seed": seed, "size": config.max_samples or size})
        except (AssertionError, ValueError, TypeError) as error:
            raise UserError(f"{key}.task_config={self._settings} does not suit {task}: {error}") from error
        self._rows: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Row:
        if index not in self._rows:
            try:
                entry = self._entries[index]
            except Exception as error:
                raise BadRow(f"reasoning-gym could not make this row ({error!r}); change `task_config`") from error
            prompt = f"{entry['question'].rstrip()}\n\nGive the final answer between <answer> and </answer>."
            made = {"task": self._task, "task_config": self._settings, "entry": entry}
            self._rows[index] = {"prompt": prompt, "ground_truth": entry["answer"]} | made
        return self._rows[index]
