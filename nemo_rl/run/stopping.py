"""When a run that keeps checkpoints should save and exit early."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import psutil

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class EarlyStop:
    """`time_limit` counts seconds from the start of this process, as a job's does."""

    def __init__(self, time_limit: float) -> None:
        self._deadline = psutil.Process().create_time() + time_limit
        self._signal: str | None = None
        self._last, self._longest = time.time(), 0.0

    @contextmanager
    def listening(self) -> Iterator["EarlyStop"]:
        """Inside, a first SIGINT or SIGTERM only leaves a note. A later SIGINT interrupts as usual."""
        main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS if main}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._signal is None:
            self._signal, self._noted = signal.Signals(number).name, now
            os.write(2, b"Saving after this step, then exiting. Press Ctrl-C again to quit at once.\n")
        elif number == signal.SIGINT and now - self._noted > 0.5:  # a launcher may pass on the same one
            raise KeyboardInterrupt

    def reason(self) -> str | None:
        """Call once after each step."""
        now = time.time()
        self._last, self._longest = now, max(self._longest, now - self._last)
        return self._signal or ("checkpoint_must_save_by" if now + self._longest >= self._deadline else None)
