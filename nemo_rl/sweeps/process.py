"""What runs in a sweep's child processes: the checks of its points, and one run's training."""

import importlib
import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from nemo_rl.cluster.quiet import silence_libraries
from nemo_rl.config.loading import ConfigError, load_recipe
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.errors import RunError, UserError, printable, shortened
from nemo_rl.run.terminal import notices

logger = logging.getLogger(__name__)

STOPPED = "it was stopped before its last step"
_CAUSE_LENGTH = 2000


class SweepWorker:
    """The server of a `ChildProcess`. Each method returns the cause of its failure, or None."""

    def __init__(self) -> None:
        silence_libraries()

    def check(self, algorithm: str, config: dict[str, Any], overrides: Sequence[str]) -> str | None:
        def check() -> None:
            from nemo_rl.preflight.recipe import preflight

            found = preflight(load_recipe(config, overrides, RECIPES[algorithm]).recipe)
            if problems := found.problems + found.unreachable:
                raise ConfigError(problems)

        return _cause_of_failure(check)

    def train(self, algorithm: str, config: dict[str, Any], overrides: Sequence[str]) -> str | None:
        """Train or resume a run. One that a signal or its time limit ends early returns `STOPPED`."""

        def train() -> None:
            loaded = load_recipe(config, overrides, RECIPES[algorithm])
            logger.info("Starting %s; importing PyTorch and transformers", algorithm)
            from nemo_rl.run.launch import launch

            folder = launch(loaded, importlib.import_module(f"nemo_rl.algorithms.{loaded.recipe.method}").train)
            if not (folder and (folder / "model").is_dir()):
                raise RunError(STOPPED)

        return _cause_of_failure(train)


def _cause_of_failure(function: Callable[[], None]) -> str | None:
    try:
        with notices():
            return function()
    except (UserError, RunError, OSError) as error:
        cause = str(error) or type(error).__name__
        print(f"Error: {printable(cause)}", file=sys.stderr)
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        print(printable(traceback.format_exc()), file=sys.stderr)
    return shortened(printable(cause), _CAUSE_LENGTH)
