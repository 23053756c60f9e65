"""A worker's handle on its engine's process. Whatever goes wrong there comes out as one error, in its own words."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from nemo_rl.cluster import progress
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.quiet import debugging
from nemo_rl.cluster.venvs.build import Interpreter
from nemo_rl.errors import UserError

# The worker's place in its own group, and an allocator setting that vLLM's and SGLang's sleep modes refuse.
_NOT_INHERITED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "PYTORCH_CUDA_ALLOC_CONF")
_TAIL_BYTES, _TAIL_LINES = 1 << 16, 30


class EngineProcess:
    """It leads a session of its own, so Ctrl-C reaches only the driver, and it ends with this object or process."""

    def __init__(self, title: str, interpreter: Interpreter | None, variables: dict[str, str]) -> None:
        self._title = title
        self._broken: WorkerError | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        python = interpreter.python if interpreter else sys.executable
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        inherited["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', '')}"  # kernels are compiled with its ninja
        own = interpreter.variables if interpreter else {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-m", "nemo_rl.generation.hosted.serve", str(theirs.fileno()), str(os.getpid())],
                env=inherited | own | variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ if debugging() else self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _end, self._process)

    def call(self, method: str, *args: Any, limit: tuple[str, float]) -> Any:
        """`limit` is a config key and its value, in seconds."""
        if self._broken:
            raise WorkerError(*self._broken.args)
        # Until the answer is read, the next call would take it for its own.
        self._broken = WorkerError(f"{self._title} was interrupted in `{method}`")
        try:
            self._connection.send((method, args))
            self._wait(method, *limit)
            outcome, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._died(method) from None
        if outcome == "failed":  # its ranks may no longer agree, so it is not used again
            raise self._fail(f"failed in `{method}`:\n{result}")
        self._broken = None
        if outcome == "refused":
            raise UserError(result)
        return result

    def _wait(self, method: str, key: str, seconds: float) -> None:
        waited = 0.0  # not the clock: time for which we were suspended is no hang
        while not self._connection.poll(0.5):
            if self._process.poll() is not None:  # a child of it may still hold the socket
                raise EOFError
            if (waited := waited + 0.5) > seconds:
                raise self._fail(f"hangs: no answer to `{method}` in {seconds:g} s ({key})")
            progress.tick()

    def _died(self, method: str) -> WorkerError:
        deadline = time.monotonic() + 5
        while (code := self._process.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        how = f"of {signal.Signals(-code).name}" if code and code < 0 else f"with status {code}"
        return self._fail(f"died {how} in `{method}`")

    def _fail(self, what: str) -> WorkerError:
        self.close()
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _TAIL_BYTES))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        tail = "\nIts last output (NRL_LOG_LEVEL=DEBUG shows all):\n" + "\n".join(lines[-_TAIL_LINES:]) if lines else ""
        self._broken = WorkerError(f"{self._title} {what}{tail}")
        return WorkerError(*self._broken.args)


def _end(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:  # some lead sessions of their own
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()
