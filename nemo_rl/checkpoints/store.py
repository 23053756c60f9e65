"""A run's checkpoint folder: locking it, finding where to resume, committing in the background and pruning."""

import contextlib
import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nemo_rl import durable
from nemo_rl.checkpoints.format import DamagedCheckpointError, TrainingInfo, open_checkpoint, write_manifest
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.training.interface import Trainer

logger = logging.getLogger(__name__)

CONSOLIDATED = Path("policy", "consolidated")


class CheckpointStore:
    """Manages the `step_N` folders under `checkpoint_dir`.

    It locks the folder against other runs until `close`. The operating system releases the lock if the process dies.
    """

    def __init__(self, config: CheckpointingConfig) -> None:
        self._config, self.root = config, Path(config.checkpoint_dir).expanduser().absolute()
        key = f"checkpointing.checkpoint_dir={config.checkpoint_dir}"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            require_writable(config)
            self._lock = durable.lock(self.root, key, "run")
        except OSError as error:
            raise _unwritable(config, error) from error
        for leftover in [*self.root.glob("tmp_step_*"), *self.root.glob("tmp_old_step_*")]:
            shutil.rmtree(leftover)
        self._committer = ThreadPoolExecutor(1, "nemo_rl commit")
        self._exporter = ThreadPoolExecutor(1, "nemo_rl export")
        self._pending: Future[None] | None = None
        self._export: Callable[[Path, Path], None] | None = None
        self._exports: dict[Path, Future[None]] = {}
        self.slowest_save = 0.0
        """The longest time so far, in seconds, from the start of a save to its commit."""
        self.unwritable = False
        """Whether a save has failed because it could not be written."""

    def folders(self) -> list[Path]:
        """List the committed checkpoints, newest first."""
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: -int(path.name[5:]))

    def newest(self) -> tuple[Path, TrainingInfo] | None:
        """Return the newest intact checkpoint, if any. Newer, damaged ones are renamed to `damaged_step_N`."""
        damaged: dict[Path, str] = {}
        for folder in self.folders():
            try:
                info = open_checkpoint(folder)
            except DamagedCheckpointError as error:
                damaged[folder] = str(error)
                continue
            for path, reason in damaged.items():
                names = (path.with_name(f"damaged_{path.name}{f'_{n}' * (n > 1)}") for n in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                logger.warning(
                    "%s. That checkpoint is kept as %s, and the run goes back to %s.", reason, aside, folder.name
                )
            return folder, info
        if damaged:
            raise UserError(
                f"no checkpoint in {self.root} is whole: {'; '.join(damaged.values())}. "
                "Restore the files, or choose another checkpointing.checkpoint_dir to start again"
            )
        return None

    def check_room(self, trained_bytes: int) -> None:
        """Warn if the disk has no room for a checkpoint of weights of this size, with any moments of AdamW."""
        copies, what = (3, "with AdamW's state") if self._config.save_optimizer else (1, "of the weights alone")
        if (free := shutil.disk_usage(self.root).free) < copies * trained_bytes:
            logger.warning(
                "%s has %.3g GB free, and a checkpoint %s takes %.3g GB; make room before the next "
                "save, or choose another checkpointing.checkpoint_dir.",
                *(self.root, free / 1e9, what, copies * trained_bytes / 1e9),
            )

    def consolidate_with(self, export: Callable[[Path, Path], None]) -> None:
        """Run `export(checkpoint, folder)` in the background for each checkpoint, old or new, with no export."""
        self._export = export
        for folder in self.folders():
            self._queue_export(folder)

    def save(self, info: TrainingInfo, trainer: Trainer, write_extras: Callable[[Path], None]) -> None:
        """Start a save, and return once the trainer has copied its state to host memory.

        `write_extras` adds the driver's own files to the folder. The shards are written in the background, and a
        failure there is raised by the next `poll`, `save` or `wait`.
        """
        self.wait()
        partial, start = self.root / f"tmp_step_{info.step}", time.monotonic()
        try:
            (partial / "policy").mkdir(parents=True)
            info.write(partial)
            write_extras(partial)
            written = trainer.save(partial / "policy")
        except RunError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        except Exception as error:  # a tokenizer's writer has its own exception for a full disk
            raise self._failed(partial, error) from error
        self._pending = self._committer.submit(self._commit, partial, written, start)

    def _commit(self, partial: Path, written: Callable[[], dict[str, durable.Fingerprint]], start: float) -> None:
        final = partial.with_name(partial.name.removeprefix("tmp_"))
        try:
            write_manifest(partial, {f"policy/{name}": entry for name, entry in written().items()})
            durable.publish(partial, final)
        except OSError as error:
            raise self._failed(partial, error) from error
        self.slowest_save = max(self.slowest_save, time.monotonic() - start)
        logger.info("Saved the checkpoint %s", final)
        self._queue_export(final)
        self._prune()

    def _failed(self, partial: Path, error: Exception) -> RunError:
        self.unwritable = True
        shutil.rmtree(partial, ignore_errors=True)
        earlier = next((f"resumes from {folder}, which is intact" for folder in self.folders()), "starts again")
        return RunError(
            f"the checkpoint {partial.name.removeprefix('tmp_')} could not be saved in {self.root}: {error}. "
            f"Once the folder has room and can be written, the same command {earlier}"
        )

    def _queue_export(self, folder: Path) -> None:
        def consolidate(export: Callable[[Path, Path], None]) -> None:
            try:
                export(folder, folder / CONSOLIDATED)
            except Exception as error:  # the checkpoint itself is safe, so the run goes on
                logger.warning("%s could not be consolidated (%s); `nemo-rl export` can do it later", folder, error)

        if self._export and not (folder / CONSOLIDATED).exists():
            self._exports[folder] = self._exporter.submit(consolidate, self._export)

    def _prune(self) -> None:
        self._exports = {folder: export for folder, export in self._exports.items() if not export.done()}
        if self._config.keep_top_k is None:
            return
        folders = self.folders()
        best = sorted(folders, key=self._score, reverse=True)[: self._config.keep_top_k]  # stable: newer wins a tie
        for folder in set(folders[1:]) - set(best):
            # An export that has not begun is dropped, or slow ones would pile checkpoints up.
            if folder not in self._exports or self._exports[folder].cancel():
                try:
                    durable.remove(folder)
                except OSError as error:
                    logger.warning("The old checkpoint %s could not be removed (%s)", folder, error)

    def _score(self, folder: Path) -> float:
        value = None
        if self._config.metric_name:
            with contextlib.suppress(OSError, ValueError, TypeError):  # a damaged one ranks last
                value = ranking_metric(self._config.metric_name, TrainingInfo.read(folder).metrics)
        if value is None or math.isnan(value):
            return -math.inf
        return value if self._config.higher_is_better else -value

    def poll(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one that is still running."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait until the last save is committed, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def finish(self) -> None:
        """Wait for the last save and for all exports, and then prune old checkpoints."""
        self.wait()
        self._exporter.submit(self._prune).result()

    def close(self) -> None:
        self._committer.shutdown()
        self._exporter.shutdown(cancel_futures=True)
        self._lock.close()


def require_writable(config: CheckpointingConfig) -> None:
    """Raise if `checkpoint_dir` cannot be made, or takes no new folder. That its old lock opens proves nothing."""
    if config.enabled:
        root = Path(config.checkpoint_dir).expanduser().absolute()
        try:
            os.rmdir(tempfile.mkdtemp(prefix=".trial_", dir=next(filter(os.path.lexists, (root, *root.parents)))))
        except OSError as error:
            raise _unwritable(config, error) from error


def _unwritable(config: CheckpointingConfig, error: OSError) -> UserError:
    key = f"checkpointing.checkpoint_dir={config.checkpoint_dir}"
    return UserError(f"{key} cannot be written ({error.strerror}); choose another folder")


def ranking_metric(name: str, metrics: Mapping[str, float]) -> float | None:
    """Look up a `checkpointing.metric_name`, such as `val:accuracy`, `train:loss` or `val:validation-<set>_loss`."""
    phase, _, metric = name.replace("val:total_reward/mean", "val:accuracy").partition(":")  # NeMo Gym's name for it
    if phase == "train":
        return metrics.get(f"train/{metric}")
    spellings = (f"validation_{metric}", f"validation-default_{metric}", metric.replace("/", "_"))
    return next((value for key, value in metrics.items() if key.replace("/", "_") in spellings), None)
