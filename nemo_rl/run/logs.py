"""Writes a run's folder: its metrics, samples, resolved recipe and TensorBoard events. docs/runs.md has the format."""

import itertools
import json
import math
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nemo_rl import durable
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.run.trackers import start_trackers

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
_JSON: TypeAdapter[Any] = TypeAdapter(Any, config={"ser_json_inf_nan": "null"})


class RunLog:
    """Logs a run to its folder and to any experiment trackers.

    A new run gets a new `exp_NNN` under `logger.log_dir`. The resumed run `run_id` goes on in its earlier folder, whose
    metrics are rewound to `step`, and whose `config.yaml` stays until a step has been taken with the new recipe. If its
    checkpoint has been copied to another `checkpoints` folder, it becomes a run of its own, with a copy of the metrics
    so far.
    """

    def __init__(
        self,
        config: LoggerConfig,
        recipe_yaml: str,
        run_id: str | None = None,
        step: int = 0,
        checkpoints: Path | None = None,
    ) -> None:
        root = Path(config.log_dir).expanduser()
        place = checkpoints and os.path.relpath(checkpoints.resolve(), root.resolve())
        earlier, earlier_place = _find(root, run_id) if run_id else (None, None)
        if run_id and earlier and earlier_place == place:
            self.folder, self.run_id = earlier, run_id
        else:
            self.folder, self.run_id = _new_folder(root), uuid.uuid4().hex
        self._tensorboard = None
        self._unwritten_recipe: str | None = recipe_yaml
        with _writing(self.folder):
            marker = {"format_version": FORMAT_VERSION, "run_id": self.run_id, "checkpoint_dir": place}
            self._replace("run.json", json.dumps(marker))
            if not (self.folder / "config.yaml").exists():
                self._write_recipe()
            self._rewind((earlier or self.folder) / METRICS, step)
            if config.tensorboard_enabled:
                from torch.utils.tensorboard import SummaryWriter

                purged = step + 1 if run_id else None
                self._tensorboard = SummaryWriter(str(self.folder / "tensorboard"), purge_step=purged)
        self._trackers = start_trackers(config, recipe_yaml, self.run_id, self.folder)

    def _replace(self, name: str, text: str) -> None:
        durable.write_text(self.folder / name, text)

    def _write_recipe(self) -> None:
        if self._unwritten_recipe is not None:
            self._replace("config.yaml", self._unwritten_recipe)
            self._unwritten_recipe = None

    def _rewind(self, path: Path, step: int) -> None:
        """Keep the metrics up to `step`. Later steps will be taken again, so their lines move to a separate file."""
        kept, later = [], []
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):  # a crash may have torn it
                (kept if json.loads(line)["step"] <= step else later).append(f"{line}\n")
        if later and path.parent == self.folder:
            with (self.folder / f"superseded_{METRICS}").open("a", encoding="utf-8") as file:
                file.writelines(later)
        self._replace(METRICS, "".join(kept))

    def sync(self) -> None:
        """Flush the metrics to disk. Call it before a checkpoint, so that a crash cannot lose a step that was saved."""
        with _writing(self.folder):
            durable.sync(self.folder / METRICS)

    def metrics(self, step: int, values: Mapping[str, float], *, final: bool = True) -> None:
        """Log a step. If its values are not `final`, the trackers do not get them, as they could not replace them."""
        with _writing(self.folder):
            self._write_recipe()
            with (self.folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(_line({"step": step, **values}))
            if self._tensorboard:
                for name, value in values.items():
                    self._tensorboard.add_scalar(name, value, step)
                self._tensorboard.flush()
        for tracker in self._trackers if final else ():
            tracker.log(step, values)

    def samples(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        write = partial(_write_samples, self.folder.absolute() / f"{name}.jsonl")
        if elsewhere := getattr(records, "write", None):  # `RemoteRecords`, whose module would import torch
            return elsewhere(write)
        write(records)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close(failed=sys.exception() is not None)  # set while a `with` block unwinds
        if self._tensorboard:
            with suppress(OSError):  # each step has been flushed, so this could only repeat that error
                self._tensorboard.close()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"the logs in {folder} could not be written: {error}. Any checkpoints are intact; "
            "run the same command once the folder has room and can be written"
        ) from error


def _write_samples(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with _writing(path.parent), path.open("w", encoding="utf-8") as file:
        file.writelines(map(_sample_line, records))


def _find(root: Path, run_id: str) -> tuple[Path | None, str | None]:
    """Return the folder of the run `run_id`, and the path of its checkpoints relative to `root`, or two Nones."""
    for file in root.glob("exp_*/run.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # another run's may be unreadable
            if (marker := json.loads(file.read_bytes()))["run_id"] == run_id:
                return file.parent, marker["checkpoint_dir"]
    return None, None


def _line(record: Mapping[str, Any]) -> str:
    """Encode one line of JSON. A number that is not finite becomes null, because JSON has no NaN."""
    plain = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
    return json.dumps(plain) + "\n"


def _sample_line(record: Mapping[str, Any]) -> str:
    """Encode a sample with pydantic, because the json module takes seconds over a step's millions of numbers."""
    try:
        return _JSON.dump_json(record, ensure_ascii=True).decode() + "\n"
    except ValueError:  # a lone surrogate
        return _line(record)


def _new_folder(root: Path) -> Path:
    """Create the next `exp_NNN` under `root`. Runs that start together get different ones."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        taken = [int(path.name[4:]) for path in root.glob("exp_*") if path.name[4:].isdecimal()]
        numbers = itertools.count(max(taken, default=0) + 1)
        while True:
            with suppress(FileExistsError):  # another run took it just now
                (folder := root / f"exp_{next(numbers):03d}").mkdir()
                return folder
    except OSError as error:
        raise UserError(f"logger.log_dir={root} cannot be written ({error.strerror}); choose another folder") from error
