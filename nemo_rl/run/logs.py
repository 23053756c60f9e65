"""The folder that a run leaves."""

import itertools
import json
import math
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl import durable
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.errors import UserError

FORMAT_VERSION = 1


class RunLog:
    """A new `exp_NNN` under `logger.log_dir`, or the one that a resumed run wrote up to `step`."""

    def __init__(self, config: LoggerConfig, recipe_yaml: str, run_id: str | None = None, step: int = 0) -> None:
        root = Path(config.log_dir).expanduser()
        self.run_id = run_id or uuid.uuid4().hex
        marker = json.dumps({"format_version": FORMAT_VERSION, "run_id": self.run_id})
        own = (file.parent for file in root.glob("exp_*/run.json") if self.run_id in file.read_text())
        self.folder = (run_id and next(own, None)) or _new_folder(root)
        self._replace("run.json", marker)
        self._replace("config.yaml", recipe_yaml)
        self._rewind(step)
        self._tensorboard = None
        if config.tensorboard_enabled:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1 if step else None)

    def _replace(self, name: str, text: str) -> None:
        (partial := self.folder / f".tmp_{name}").write_text(text, encoding="utf-8")
        durable.publish(partial, self.folder / name)

    def _rewind(self, step: int) -> None:
        """Steps after the checkpoint will be taken again. Their earlier lines move to a file of their own."""
        path = self.folder / "metrics.jsonl"
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        kept = list(itertools.takewhile(lambda line: line.endswith("}\n") and json.loads(line)["step"] <= step, lines))
        if len(kept) < len(lines):
            with (self.folder / "superseded_metrics.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(line for line in lines[len(kept) :] if line.endswith("}\n"))
        self._replace(path.name, "".join(kept))

    def sync(self) -> None:
        """Before a checkpoint, so that no step up to it can be lost from the log."""
        durable.sync(self.folder / "metrics.jsonl")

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
