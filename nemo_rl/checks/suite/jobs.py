"""Runs a case as the command that a user would type, here or through Slurm, in as many jobs as it takes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from nemo_rl.checks.suite.expectations import SuiteCase, read_metrics, steps_taken
from nemo_rl.config.loading import algorithm_of, load_recipe
from nemo_rl.config.overrides import quoted
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.errors import UserError, printable

OUTPUT = "output.log"
_SAVE_PERIOD = 50
"""The most steps that a job loses if it is killed."""
_GRACE_MINUTES = 10
"""How long a job may outlast its time limit, to start, finish a step and save, before it is ended."""


@dataclass(frozen=True)
class JobResult:
    """The exit status of a case's last job, the total time in seconds, and the number of jobs."""

    status: int
    seconds: float
    jobs: int


def execute(case: SuiteCase, folder: Path, minutes: float, slurm: Path | None) -> JobResult:
    """Run a case in jobs of at most `minutes` each, continuing from whatever an earlier call left in `folder`."""
    if (done := folder / "done.json").exists():
        return JobResult(**json.loads(done.read_bytes()))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        command, variables = _command(case, folder, minutes, slurm)
    except UserError as error:
        (folder / OUTPUT).write_text(f"Error: {printable(str(error))}\n", encoding="utf-8")
        return JobResult(2, 0, 0)
    start, jobs, taken = time.monotonic(), 0, len(steps_taken(read_metrics(folder)))
    while True:
        timeout = None if variables else 60 * (minutes + _GRACE_MINUTES)  # Slurm keeps its own time, after the queue
        status, jobs = _job(command, variables, folder / OUTPUT, timeout), jobs + 1
        before, taken = taken, len(steps_taken(read_metrics(folder)))
        if status or case.expectation.rehearse or not before < taken < case.expectation.steps:
            break
    outcome = JobResult(status, time.monotonic() - start, jobs)
    if not status and taken >= case.expectation.steps:
        for weights in [*folder.glob("checkpoints"), *folder.glob("exp_*/model")]:
            shutil.rmtree(weights)
        done.write_text(json.dumps(asdict(outcome)))
    return outcome


def _command(case: SuiteCase, folder: Path, minutes: float, slurm: Path | None) -> tuple[list[str], dict[str, str]]:
    """Return the command for one job and its extra environment variables, of which only Slurm has any."""
    own = case.expectation
    recipe = load_recipe(case.recipe, own.overrides, RECIPES[algorithm_of(case.recipe, own.overrides)]).recipe
    command = [sys.executable, "-m", "nemo_rl.cli.main", recipe.algorithm, "--config", str(case.recipe.absolute())]
    loop = {"max_num_steps": own.steps, "max_num_epochs": -1, "val_at_start": True, "val_at_end": True}
    command += [f"{recipe.section}.{name}={value}" for name, value in loop.items()]
    command += [*own.overrides, f"logger.log_dir={quoted(folder)}"]
    if own.rehearse:
        return [*command, "--rehearse"], {}
    saving = {"enabled": True, "checkpoint_dir": quoted(folder / "checkpoints"), "metric_name": "null"}
    saving |= {"save_period": min(own.steps, _SAVE_PERIOD), "checkpoint_must_save_by": f"'0:0:0:{round(60 * minutes)}'"}
    command += [f"checkpointing.{name}={value}" for name, value in saving.items()]
    if not slurm:
        return command, {}
    submit = ["sbatch", "--wait", f"--job-name={case.name}", f"--time={round(minutes) + _GRACE_MINUTES}"]
    submit += [f"--nodes={recipe.cluster.num_nodes}", f"--output={folder / OUTPUT}", "--open-mode=append"]
    submit += [f"--gres=gpu:{recipe.cluster.gpus_per_node}"] * (recipe.cluster.device != "cpu")
    return [*submit, str(slurm)], {"COMMAND": shlex.join(command), "BASE_LOG_DIR": str(folder)}


def _job(command: list[str], variables: dict[str, str], output: Path, timeout: float | None) -> int:
    with output.open("a", encoding="utf-8") as file:
        print("$", printable(shlex.join(command)), file=file, flush=True)
        try:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            return subprocess.run(command, env=os.environ | variables, timeout=timeout, **streams).returncode  # pyright: ignore[reportCallIssue, reportArgumentType]
        except subprocess.TimeoutExpired:  # its workers end with it
            print(f"Error: the job was ended after {timeout:g} s; raise --time-limit", file=file)
            return 124
