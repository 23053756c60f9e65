"""The Python API: the commands of `nemo-rl` as functions.

`config` is a dict, a YAML file or a bundled recipe's name, and each override is a `key=value` string as on the command
line. docs/library.md describes the objects that take the place of keys. The functions import torch only when they are
called, so that importing the package stays quick.
"""

import importlib
import inspect
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_rl.config.bundled import recipes
from nemo_rl.config.loading import Config, algorithm_of, label
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import RECIPES, LoopRecipe
from nemo_rl.errors import RunError, UserError, printable
from nemo_rl.library.inputs import PassedObjects
from nemo_rl.metrics import OnStep
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.run.terminal import console, notices

if TYPE_CHECKING:
    from nemo_rl.library.loop import Loop

__all__ = [
    "RunError",
    "RunFolder",
    "UserError",
    "check",
    "evaluate",
    "export",
    "recipes",
    "report",
    "start",
    "sweep",
    "train",
]

logger = logging.getLogger(__name__)


@notices()
def train(
    config: Config,
    *overrides: str,
    algorithm: str | None = None,
    model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    reward: Any = None,
    reward_weights: Sequence[float] | None = None,
    on_step: OnStep | None = None,
) -> RunFolder | None:
    """Train a model, or resume from the recipe's newest checkpoint, and return the run's folder.

    The recipe's sections tell which algorithm to run, unless `algorithm` names one. The result is None only if a signal
    stopped a run with checkpoints before its first step.
    """
    name = algorithm or algorithm_of(config, overrides)
    if name not in RECIPES:
        raise UserError(f"algorithm={algorithm} is not known; use one of {', '.join(RECIPES)}")
    _check_callback(on_step)
    inputs = PassedObjects(model, tokenizer, train_dataset, eval_dataset, reward, reward_weights)
    with inputs.in_recipe(config, overrides, RECIPES[name]) as loaded:
        logger.info("Starting %s with %s; importing PyTorch and transformers", name, label(config))
        from nemo_rl.run.launch import launch

        folder = launch(loaded, importlib.import_module(f"nemo_rl.algorithms.{loaded.recipe.method}").train, on_step)
    return RunFolder(folder) if folder else None


@contextmanager
def start(
    config: Config,
    *overrides: str,
    model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    reward: Any = None,
    reward_weights: Sequence[float] | None = None,
    on_step: OnStep | None = None,
) -> Iterator["Loop"]:
    """Start or resume a GRPO recipe's run for the length of a `with` block, and leave its steps to the caller."""
    _check_callback(on_step)
    inputs = PassedObjects(model, tokenizer, train_dataset, eval_dataset, reward, reward_weights)
    with notices(), inputs.in_recipe(config, overrides, LoopRecipe) as loaded:
        logger.info("Starting a loop with %s; importing PyTorch and transformers", label(config))
        from nemo_rl.library.loop import start_loop

        with start_loop(loaded, on_step) as loop:
            yield loop


@notices()
def evaluate(
    config: Config,
    *overrides: str,
    model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    reward: Any = None,
    reward_weights: Sequence[float] | None = None,
    on_step: OnStep | None = None,
) -> dict[str, Any]:
    """Score a model or a checkpoint, and return the results in the form of `results.json`."""
    _check_callback(on_step)
    inputs = PassedObjects(model, tokenizer, train_dataset, eval_dataset, reward, reward_weights)
    with inputs.in_recipe(config, overrides, EvalRecipe) as loaded:
        logger.info("Starting the evaluation with %s; importing PyTorch and transformers", label(config))
        from nemo_rl.evaluation import loop

        return loop.evaluate(loaded, on_step)


@notices()
def sweep(
    config: Config,
    *overrides: str,
    seeds: Iterable[int] | None = None,
    metric: str | None = None,
    mode: str | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Train each point of a grid such as `"a.b=1,2"` with each seed, and return the ranking, as in `sweep.json`.

    A run that fails raises nothing; the result counts it under `failed`.
    """
    from nemo_rl.sweeps import loop

    return loop.sweep(config, overrides, seeds, metric, mode, out)


@notices()
def check(config: Config, *overrides: str, gpu: str | None = None) -> None:
    """Check a recipe without loading weights, and raise one `UserError` that lists all of its problems.

    With `gpu`, such as `H100` or `24GB`, it is a problem if the recipe does not fit that GPU.
    """
    logger.info("Checking %s", label(config))
    from nemo_rl.checks import check as command

    command.check(config, overrides, gpu)


@notices()
def export(checkpoint: str | Path, folder: str | Path, *, merge: bool = False, precision: str | None = None) -> Path:
    """Turn a `step_N` folder into a Hugging Face folder. `merge` merges a LoRA adapter into its base model.

    `precision` is `float32`, `bfloat16` or `float16`. By default, all that training built is written in float32.
    """
    logger.info("Exporting %s", checkpoint)
    from nemo_rl.checkpoints.export import export_checkpoint

    folder = Path(folder).expanduser()
    export_checkpoint(Path(checkpoint).expanduser(), folder, merge=merge, precision=precision)
    console.print(f"Saved the model to {printable(str(folder))}", style="bold green")
    return folder


@notices()
def report(*runs: str | Path | RunFolder, output: str | Path = "report.html") -> Path:
    """Write one HTML page with the runs' curves, samples and warnings, and return its path."""
    from nemo_rl.reporting.page import write_page

    output = Path(output).expanduser()
    write_page([run if isinstance(run, RunFolder) else RunFolder(run) for run in runs], output)
    console.print(f"Saved the report to {printable(str(output))}", style="bold green")
    return output


def _check_callback(on_step: OnStep | None) -> None:
    """Refuse now what would otherwise fail, or never run, once the first step has been taken."""
    if on_step is None:
        return
    if not callable(on_step) or inspect.iscoroutinefunction(on_step):
        raise UserError("on_step must be a plain function of (step, metrics), and not a list or an `async def`")
    try:
        with suppress(ValueError):  # a built-in function may have no signature
            inspect.signature(on_step).bind(1, {})
    except TypeError as error:
        raise UserError(f"on_step is called with (step, metrics), which it does not take: {error}") from None
