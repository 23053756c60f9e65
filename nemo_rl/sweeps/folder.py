"""A sweep's folder: which runs it holds, and how each of them ended. docs/sweeps.md has the format."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nemo_rl import durable
from nemo_rl.errors import UserError, shortened
from nemo_rl.sweeps.grid import SweepRun

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESULTS, REPORT, STATUS, CHECKPOINTS = "sweep.json", "report.html", "status.json", "checkpoints"

type Status = Literal["unfinished", "finished", "failed"]


class _Stored(BaseModel):
    format_version: Literal[1] = FORMAT_VERSION
    status: Status
    cause: str | None
    settings: dict[str, Any]


@dataclass
class PlacedRun:
    """A run with its folder, and what has become of it so far. `cause` is why it failed."""

    run: SweepRun
    folder: Path
    status: Status = "unfinished"
    cause: str | None = None

    def record(self, status: Status, cause: str | None = None) -> None:
        self.status, self.cause = status, cause
        self.folder.mkdir(parents=True, exist_ok=True)
        stored = _Stored(status=status, cause=cause, settings=self.run.settings)
        durable.write_text(self.folder / STATUS, json.dumps(stored.model_dump(), indent=1) + "\n")


class SweepFolder:
    """Locks a folder against other sweeps until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            if (path / REPORT).exists() and not (path / RESULTS).exists():
                raise UserError(f"{path} holds a {REPORT} that is not a sweep's; name another folder with --out")
            self._lock = durable.lock(path, str(path), "sweep")
        except OSError as error:
            raise UserError(f"{path} cannot be written ({error.strerror}); name another folder with --out") from error

    def close(self) -> None:
        self._lock.close()

    def place(self, runs: Sequence[SweepRun]) -> list[PlacedRun]:
        """Give each run the folder of an earlier run with the same recipe, whatever its name, or else a new one."""
        stored = {file.parent: _read(file) for file in sorted(self.path.glob(f"*/seed-*/{STATUS}"))}
        finished_last = sorted(stored, key=lambda folder: stored[folder].status == "finished")
        known = {runs[0].identity(stored[folder].settings): folder for folder in finished_last}
        earlier = [known.get(run.identity(run.settings)) for run in runs]
        placed = []
        for run, folder in zip(runs, earlier, strict=True):
            if folder:
                placed.append(PlacedRun(run, folder, stored[folder].status, stored[folder].cause))
                continue
            other = stored.get(folder := self.path / run.name)
            if other and (other.status == "finished" or folder in earlier or any(folder.glob(f"{CHECKPOINTS}/step_*"))):
                raise UserError(_changed(run, folder, other.settings))
            placed.append(PlacedRun(run, folder))
        if others := len(stored.keys() - {own.folder for own in placed}):
            logger.warning("%d earlier run(s) in %s have other recipes, and are left out.", others, self.path)
        return placed

    def write_results(self, results: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1)
        durable.write_text(self.path / RESULTS, text + "\n")


def _read(file: Path) -> _Stored:
    try:
        return _Stored.model_validate(json.loads(file.read_bytes()))
    except ValueError:
        raise UserError(
            f"{file} is damaged, or is not in format {FORMAT_VERSION}; use the nemo-rl that wrote it, "
            "or remove that run's folder to train it again"
        ) from None


def _changed(run: SweepRun, folder: Path, settings: Mapping[str, Any]) -> str:
    old, new = run.relevant(settings), run.relevant(run.settings)
    changes = [
        f"{key} was {shortened(old.get(key, 'not set'), 80)} and is {shortened(new.get(key, 'not set'), 80)}"
        for key in sorted(old | new)
        if old.get(key) != new.get(key)
    ]
    return (
        f"the recipe has changed since {folder} was trained: {'; '.join(changes[:5])}{'; …' * (len(changes) > 5)}. "
        "Change it back, name another folder with --out, or remove the runs that are to be trained again"
    )
