"""When a run that keeps checkpoints should save and exit early."""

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
    """A signal came while the run was starting."""


class EarlyStop:
    """`time_limit` counts seconds from the start of this process, as a job's does.

    Attributes:
        signal: the name of the first one that came.
    """

    def __init__(self, time_limit: float) -> None:
        self._deadline = psutil.Process().create_time() + time_limit
        self.signal: str | None = None
        self._training = False
        self._noted = self._last = self._longest = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, a first SIGINT or SIGTERM raises `NothingToSave`. A later SIGINT interrupts as usual."""
        main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Inside, that first signal only leaves a note for `reason`."""
        self._training, self._last = True, time.time()
        try:
            yield
        finally:
            self._training = False

    def _note(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.signal is None:
            self.signal, self._noted = signal.Signals(number).name, now
            # In `… | tee log` the same signal ends the reader, and rich would then exit before the save.
            console.on_broken_pipe = _discard_output
            if not self._training:
                raise NothingToSave
            with suppress(OSError):
                os.write(2, b"Saving after this step, then exiting. Press Ctrl-C again to quit at once.\n")
        elif number == signal.SIGINT and now - self._noted > 0.5:  # a launcher may pass on the same one
            raise KeyboardInterrupt

    def reason(self, save_seconds: float) -> str | None:
        """Call once after each step, with how long a save may take."""
        now = time.time()
        self._last, self._longest = now, max(self._longest, now - self._last)
        late = now + self._longest + save_seconds >= self._deadline
        return self.signal or ("checkpoint_must_save_by" if late else None)


def _discard_output() -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
