"""Decides when a run with checkpoints saves and exits early: on a signal, or ahead of a time limit."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from nemo_rl.run.terminal import console

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class NothingToSave(KeyboardInterrupt):
    """Raised when a signal arrives while the run is still starting, so there is no step to save."""


class EarlyStop:
    """Watches for SIGINT, SIGTERM and the time limit, so that the loop can stop between steps.

    `time_limit` is in seconds from the start of this process, as a cluster job's limit is.

    Attributes:
        signal: the name of the first signal that arrived, if any.
    """

    def __init__(self, time_limit: float) -> None:
        self._deadline = psutil.Process().create_time() + time_limit
        self.signal: str | None = None
        self._training = False
        self._signal_time = self._step_start = self._longest_step = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle signals in this block: the first raises `NothingToSave`, and a later SIGINT interrupts as usual."""
        main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def training(self) -> Iterator[None]:
        """In this block the first signal raises nothing. It is recorded, and `reason` reports it after the step."""
        self._training, self._step_start = True, time.time()
        try:
            yield
        finally:
            self._training = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.signal is None:
            self.signal, self._signal_time = signal.Signals(number).name, now
            # In `… | tee log` the same signal ends the reader, and rich would then exit before the save.
            console.on_broken_pipe = _discard_output
            if not self._training:
                raise NothingToSave
            with suppress(OSError):
                os.write(2, b"Saving after this step, then exiting. Press Ctrl-C again to quit at once.\n")
        elif number == signal.SIGINT and now - self._signal_time > 0.5:  # a launcher may repeat the first
            raise KeyboardInterrupt

    def reason(self, save_seconds: float) -> str | None:
        """Return why the run should stop now, or None. Call it once after each step.

        The time limit counts as reached if the longest step so far and a save of `save_seconds` would pass it.
        """
        now = time.time()
        self._step_start, self._longest_step = now, max(self._longest_step, now - self._step_start)
        late = now + self._longest_step + save_seconds >= self._deadline
        return self.signal or ("checkpoint_must_save_by" if late else None)


def _discard_output() -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
