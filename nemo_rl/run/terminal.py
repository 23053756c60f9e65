"""A run's output on the terminal: notices, a progress bar, a line for each step and a few validation samples."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from nemo_rl import env_vars
from nemo_rl.config.secrets import Secrets
from nemo_rl.errors import RunError, UserError, one_line, printable
from nemo_rl.redaction import redact

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

# The metrics on a step's line, with their labels and formats.
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/critic/loss": "critic {:.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/kl_penalty": "kl {:.4f}",
    "train/mean_gen_tokens_per_sample": "length {:.1f}",
    "train/grad_norm": "grad {:.3g}",
    "train/lr": "lr {:.2e}",
    "timing/train/total_step_time": "{:.1f} s",
}
_SHOWN_CHARACTERS = 240


class NoticeHandler(logging.Handler):
    """Prints the package's log records above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = redact(record.getMessage()), ()  # also for a script's own handlers, which come later
        warning = record.levelno >= logging.WARNING
        message = "Warning: " * warning + printable(record.getMessage())
        console.print(Text(message, style="yellow" if warning else "dim"))


@contextmanager
def notices() -> Iterator[None]:
    """Print the package's log records while the block runs. Nested uses print each record only once.

    An exception that shows a secret, in its message or in its causes, is replaced by one that does not.
    """
    logger, handler = logging.getLogger("nemo_rl"), NoticeHandler()
    level, outermost = logger.level, not any(isinstance(other, NoticeHandler) for other in logger.handlers)
    try:
        if outermost:
            logger.setLevel(env_vars.log_level())
            logger.addHandler(handler)
            Secrets()  # those of the environment
            env_vars.warn_unknown()
        yield
    except Exception as error:
        if redact(whole := "".join(traceback.format_exception(error))) == whole:
            raise
        kind = UserError if isinstance(error, UserError) else RunError
        text = str(error) if isinstance(error, UserError | RunError | OSError) else whole
        raise kind(redact(text)).with_traceback(error.__traceback__) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Display:
    """Shows a progress bar while its `with` block runs, and prints each step. `total` is None if there is no end."""

    def __init__(self, done: int, total: int | None) -> None:
        self._total = total
        self._times = deque([time.monotonic()], maxlen=21)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the ETA."""
        self._times[-1] = time.monotonic()

    def step(self, number: int, values: Mapping[str, float]) -> None:
        """Print a step's main metrics, with an ETA from the last 20 steps."""
        self._times.append(time.monotonic())
        eta = ""
        if self._total:
            pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            eta = f"ETA {timedelta(seconds=round(pace * (self._total - number)))}"
        self._bar.update(self._task, completed=number, description=eta)
        shown = [form.format(values[name]) for name, form in _SHOWN.items() if name in values]
        if failures := values.get("train/reward_failures"):
            shown.append(f"{failures:.0f} not scored")
        title = f"step {number:>{len(str(self._total))}}/{self._total}" if self._total else f"step {number}"
        console.print(Text.assemble((title, "bold"), "  ", "  ".join(shown), "  ", (eta, "dim")))

    def validation(self, title: str, values: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        """Print a validation set's metrics, then each sample's reward and last two messages."""
        console.print(Text.assemble((title, "bold cyan"), *(f"  {name} {value:.4g}" for name, value in values.items())))
        for sample in samples:
            prompt, reply = (one_line(str(text), _SHOWN_CHARACTERS) for text in sample["content"][-2:])
            console.print(Text.assemble((f"  [{sample['rewards']:g}] ", "bold"), (prompt, "dim"), " → ", reply))
