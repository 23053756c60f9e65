"""Decides when a run with checkpoints saves and exits early: on a signal, or ahead of a time limit."""

import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from nemo_rl.errors import Terminated
from nemo_rl.run.terminal import console

_INSISTENT = (signal.SIGINT, signal.SIGTERM)
"""The signals that end the run at once when one of them comes a second time."""
_OTHERS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""A closed terminal and the schedulers' warnings. One that is ignored, as under `nohup`, or handled stays so."""
CLEAN_UP_S = 3.0


class NothingToSave(KeyboardInterrupt):
    """Raised when a signal arrives while the run is still starting, so there is no step to save."""


class EarlyStop:
    """Watches for signals and the time limit, so that the loop can stop between steps.

    `time_limit` is in seconds from the start of this process, as a cluster job's limit is.

    Attributes:
        signal: the name of the first signal that arrived, if any.
        relay: is called on that signal during `training`, for a process whose child does the training.
    """

    def __init__(self, time_limit: float) -> None:
        self._deadline = psutil.Process().create_time() + time_limit
        self.signal: str | None = None
        self.relay: Callable[[], None] = lambda: None
        self._training = False
        self._asked_at: float | None = None
        self._step_start = self._longest_step = 0.0
        self._exit = threading.Timer(CLEAN_UP_S, os._exit, [128 + signal.SIGTERM])

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle signals in this block: the first raises `NothingToSave`, and a second SIGINT or SIGTERM interrupts."""
        main = threading.current_thread() is threading.main_thread()
        fatal = [number for number in _OTHERS if signal.getsignal(number) == signal.SIG_DFL]
        previous = {number: signal.signal(number, self._on_signal) for number in (*_INSISTENT, *fatal) if main}
        try:
            yield
        finally:
            self._exit.cancel()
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
        if number == signal.SIGHUP:  # each write to a terminal that has closed would raise
            for descriptor in (1, 2):
                if stat.S_ISCHR(os.fstat(descriptor).st_mode):
                    _discard_output(descriptor)
        if number in _INSISTENT and self._asked_at is None:
            self._asked_at = time.monotonic()
        elif number in _INSISTENT and time.monotonic() - (self._asked_at or 0) > 0.5:  # a launcher may repeat the first
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            if not self._exit.is_alive():  # closing would wait for a save in progress, and for the trackers
                self._exit.start()
            raise Terminated
        if self.signal is None:
            self.signal = signal.Signals(number).name
            # In `… | tee log` the same signal ends the reader, and rich would then exit before the save.
            console.on_broken_pipe = lambda: _discard_output(sys.stdout.fileno())
            if not self._training:
                raise NothingToSave
            self.relay()
            with suppress(OSError):
                os.write(2, b"Saving after this step, then exiting. A second Ctrl-C or SIGTERM quits at once.\n")
            time.sleep(0.2)  # a repeat that came during a long call of torch would be handled late, and so count

    def reason(self, save_seconds: float) -> str | None:
        """Return why the run should stop now, or None. Call it once after each step.

        The time limit counts as reached if the longest step so far and a save of `save_seconds` would pass it.
        """
        now = time.time()
        self._step_start, self._longest_step = now, max(self._longest_step, now - self._step_start)
        late = now + self._longest_step + save_seconds >= self._deadline
        return self.signal or ("checkpoint_must_save_by" if late else None)


def _discard_output(descriptor: int) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
