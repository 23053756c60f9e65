"""Checks a sweep's points, trains the runs that have not finished, one after another, and ranks them."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from nemo_rl.cluster.child_process import ChildDied, ChildProcess
from nemo_rl.config.loading import Config
from nemo_rl.config.overrides import quoted
from nemo_rl.errors import Terminated, UserError, one_line, printable
from nemo_rl.reporting.ranking import Ranking, SeedResult, goal_of
from nemo_rl.run.stopping import EarlyStop
from nemo_rl.run.terminal import console
from nemo_rl.sweeps.folder import CHECKPOINTS, REPORT, PlacedRun, SweepFolder
from nemo_rl.sweeps.grid import expand
from nemo_rl.sweeps.process import STOPPED, SweepWorker

logger = logging.getLogger(__name__)

OUTPUT = "output.log"
CHECK_SECONDS = 120
"""How long the checks of models and data may take, for all points together."""
_EXIT_SECONDS = 30


def sweep(
    config: Config,
    overrides: Sequence[str],
    seeds: Iterable[int] | None,
    metric: str | None,
    mode: str | None,
    out: str | Path | None,
) -> dict[str, Any]:
    """Run a sweep or go on with it, and return its results. After a signal it writes them, and then raises."""
    mode = goal_of(metric, mode)
    runs = expand(config, overrides, seeds)
    recipe, stop = runs[0].recipe, EarlyStop(math.inf)
    stem = f"-{Path(config).name.removesuffix('.yaml')}" if isinstance(config, str | os.PathLike) else ""
    with closing(SweepFolder(Path(out or Path(recipe.logger.log_dir, f"sweep{stem}")).expanduser())) as folder:
        placed = folder.place(runs)
        finished = sum(own.status == "finished" for own in placed)
        console.print(printable(f"{len(runs)} run(s) in {folder.path}, of which {finished} finished earlier."))
        if recipe.checkpointing.enabled and "checkpoint_dir" in recipe.checkpointing.model_fields_set:
            logger.info("Each run keeps its checkpoints in its own folder, not in checkpointing.checkpoint_dir")
        with suppress(KeyboardInterrupt), stop.listening():
            _train_all(_checked(placed), placed, stop, metric)

        ranking = Ranking([_result(own) for own in placed], metric, mode)
        results = {"report": str(folder.path / REPORT), **ranking.results()}
        folder.write_results(results)
        ranking.write_page(folder.path / REPORT)
    ranking.print_table()
    console.print(f"Saved the report to {printable(results['report'])}", style="bold green")
    if results["unfinished"]:
        console.print(f"{results['unfinished']} run(s) have not finished. Run the same command to go on.", style="bold")
    if stop.signal:
        raise KeyboardInterrupt if stop.signal == "SIGINT" else Terminated
    if problem := ranking.problem():
        raise UserError(problem)
    return results


def _result(own: PlacedRun) -> SeedResult:
    return SeedResult(own.run.point, own.run.recipe.loop.seed, own.folder, own.status, own.cause)


def _checked(placed: list[PlacedRun]) -> list[PlacedRun]:
    """Check each point's model and data, and return the runs to train. Those of a point with a problem fail now."""
    pending = [own for own in placed if own.status != "finished"]
    points = {str(own.run.point): own for own in reversed(pending)}
    if not points:
        return []
    logger.info("Checking the models and the data of %d point(s)", len(points))
    causes, deadline = {}, time.monotonic() + CHECK_SECONDS
    with _process(Path(os.devnull)) as child, suppress(TimeoutError, ChildDied):
        for point, own in reversed(points.items()):
            causes[point] = child.call("check", *_arguments(own), timeout=max(deadline - time.monotonic(), 1))
    if unchecked := len(points) - len(causes):
        logger.info("The checks were cut short, so %d point(s) are checked only when their runs start", unchecked)
    if len(pending) == len(placed) and all(map(causes.get, points)):
        raise UserError(f"no run of the sweep can start: {next(iter(causes.values()))}")
    for own in pending:
        if cause := causes.get(str(own.run.point)):
            own.record("failed", cause)
            logger.warning("%s cannot start: %s", own.run.name, one_line(cause, 400))
    return [own for own in pending if not causes.get(str(own.run.point))]


def _train_all(pending: list[PlacedRun], placed: list[PlacedRun], stop: EarlyStop, metric: str | None) -> None:
    """Train the runs in turn, until a signal comes or `checkpoint_must_save_by`, which is the whole sweep's."""
    for number, own in enumerate(pending, len(placed) - len(pending) + 1):
        saving, start = own.run.recipe.checkpointing, time.time()
        left = psutil.Process().create_time() + saving.time_limit - start if saving.enabled else math.inf
        if stop.signal or (left <= 0 and own is not pending[0]):
            return
        title = f"[{number}/{len(placed)}] {own.run.name}"
        console.print(printable(f"{title} is training; its output is in {own.folder / OUTPUT}"), style="dim")
        own.record("unfinished")
        cause = _train(own, stop, left)
        if cause and (stop.signal or (cause == STOPPED and left < math.inf)):
            return
        own.record("failed" if cause else "finished", cause)
        if cause:
            console.print(f"{title} failed: {one_line(cause, 400)}", style="red")
            continue
        console.print(f"{title} finished in {timedelta(seconds=round(time.time() - start))}")
        if metric and own is pending[0] and (problem := Ranking([_result(own)], metric, "max").problem()):
            logger.warning(problem)


def _train(own: PlacedRun, stop: EarlyStop, seconds: float) -> str | None:
    """Train one run in a new process, and return the cause if it does not finish."""
    limit = [f"checkpointing.checkpoint_must_save_by='0:0:0:{max(0, int(seconds))}'"] if seconds < math.inf else []
    with _process(own.folder / OUTPUT) as child:
        stop.relay = child.popen.terminate
        try:
            with stop.training() if own.run.recipe.checkpointing.enabled else nullcontext():
                return child.call("train", *_arguments(own, *limit), timeout=math.inf)
        except ChildDied as death:
            return f"its process {death}" + ", as when the machine runs out of memory" * (death.status == -9)


@contextmanager
def _process(output: Path) -> Iterator[ChildProcess]:
    """A child that ends with the block or with this process, however that ends, and takes its own children along."""
    with output.open("a", encoding="utf-8") as file:
        child, grace = ChildProcess(SweepWorker, output=file), 0
    try:
        yield child
        grace = _EXIT_SECONDS
    finally:
        child.disconnect()
        child.kill(grace)


def _arguments(own: PlacedRun, *more: str) -> tuple[str, dict[str, Any], list[str]]:
    """Return the algorithm, the config and the overrides of a run, with its own folders and its trackers' names."""
    run, folder, trackers = own.run, own.folder.absolute(), own.run.recipe.logger
    keys: dict[str, object] = {"logger.log_dir": folder, "checkpointing.checkpoint_dir": folder / CHECKPOINTS}
    if trackers.wandb_enabled:
        keys["logger.wandb.name"] = "/".join(filter(None, [trackers.wandb.name, run.name]))
    if trackers.mlflow_enabled:
        keys["logger.mlflow.run_name"] = "/".join(filter(None, [trackers.mlflow.run_name, run.name]))
    own_keys = [f"{key}={quoted(value)}" for key, value in keys.items()]
    return run.recipe.algorithm, run.config, [*run.overrides, *own_keys, *more]
