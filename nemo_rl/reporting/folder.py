"""Reads the recipe, metrics and samples in the folder of a run, which may still be under way."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.config import files
from nemo_rl.config.tree import show
from nemo_rl.data.readers.text import read_text
from nemo_rl.errors import UserError
from nemo_rl.run.logs import METRICS

logger = logging.getLogger(__name__)


class RunFolder:
    """Read access to one run's log folder.

    `path` is an `exp_NNN` folder, a `logger.log_dir`, which stands for its newest run, or a file of metrics.
    """

    def __init__(self, path: str | Path) -> None:
        given = Path(os.path.expanduser(path))
        numbered = {int(file.parent.name[4:]): file for file in given.glob(f"exp_*/{METRICS}") if _is_run(file.parent)}
        self._file = given if given.is_file() else numbered[max(numbered)] if numbered else given / METRICS
        if not self._file.is_file():
            raise UserError(f"there is no {METRICS} in {given} or in an exp_NNN folder in it; name a run's folder")
        self.path = self._file.parent

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    @property
    def model(self) -> Path | None:
        """The final model's folder, once the run has finished."""
        return self.path / "model" if (self.path / "model").is_dir() else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved recipe."""
        return files.read(self.path / "config.yaml") if (self.path / "config.yaml").is_file() else {}

    @cached_property
    def metrics(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step, in order. A value that was not finite is NaN."""
        found: dict[str, dict[int, float]] = {}
        for where, line in _objects(self._file):
            step = _number(line.pop("step", None), f"{where}: step")
            if not step.is_integer() or step < 0:
                raise UserError(f'{where}: each line needs a "step" that is a whole number from 0')
            for name, value in line.items():
                found.setdefault(name, {})[int(step)] = _number(value, f"{where}: {name}")
        return {name: dict(sorted(points.items())) for name, points in found.items()}

    def sampled_steps(self, kind: str) -> list[int]:
        """List the steps whose samples were logged. `kind` is `train` or `val`."""
        matches = (re.fullmatch(rf"{kind}_data_step(0|[1-9][0-9]*)\.jsonl", name) for name in os.listdir(self.path))
        # After a resume, the files of the steps that are yet to be taken again are still there.
        return sorted(step for match in matches if match and (step := int(match[1])) <= self.last_step)

    @cached_property
    def last_step(self) -> int:
        return max((max(points) for points in self.metrics.values()), default=0)

    def samples(self, kind: str, step: int) -> list[dict[str, Any]]:
        """Read a step's samples, without their per-token lists. A reward that is missing or failed is NaN."""
        return [
            {name: value for name, value in line.items() if not name.startswith(("token_", "generation_logprobs"))}
            | {"rewards": _number(line.get("rewards"), f"{where}: rewards")}
            for where, line in _objects(self.path / f"{kind}_data_step{step}.jsonl")
        ]


def _is_run(folder: Path) -> bool:
    return folder.name[4:].isdecimal()


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = re.split("[\r\n]", read_text(str(path), "run"))
    for number, line in enumerate(lines, 1):
        try:
            parsed = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            if number == len(lines) and line.startswith("{"):
                return logger.warning("%s:%d is left out: the run stopped, or is still writing it.", path, number)
            parsed = None
        if not isinstance(parsed, dict):
            raise UserError(f"{path}:{number}: this is not one JSON object, as a run writes on each line")
        if parsed:
            yield f"{path}:{number}", parsed


def _number(value: Any, what: str) -> float:
    if value is not None and not isinstance(value, int | float):
        raise UserError(f"{what} is {show(value)}, not a JSON number")
    return float(value) if value is not None and abs(value) < 1e300 else math.nan  # sums of larger ones overflow
