"""The folder that a run leaves."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.errors import UserError

FORMAT_VERSION = 1


class RunLog:
    """A new `exp_NNN` under `logger.log_dir`."""

    def __init__(self, config: LoggerConfig, recipe_yaml: str) -> None:
        self.folder = _new_folder(Path(config.log_dir).expanduser())
        (self.folder / "config.yaml").write_text(recipe_yaml, encoding="utf-8")
        (self.folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION}))
        self._tensorboard = None
        if config.tensorboard_enabled:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(self.folder / "tensorboard"))

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_line({"step": step, **values}))
        if self._tensorboard:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()

    def samples(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(map(_line, records))

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


def _line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a number that is not finite is null."""
    plain = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
    return json.dumps(plain) + "\n"


def _new_folder(root: Path) -> Path:
    try:
        root.mkdir(parents=True, exist_ok=True)
        taken = [int(path.name[4:]) for path in root.glob("exp_*") if path.name[4:].isdecimal()]
        for number in itertools.count(max(taken, default=0) + 1):
            try:
                (folder := root / f"exp_{number:03d}").mkdir()
                return folder
            except FileExistsError:  # another run took it just now
                continue
    except OSError as error:
        raise UserError(f"logger.log_dir={root} cannot be written ({error.strerror}); choose another folder") from error
    raise AssertionError("unreachable")
