"""A generation worker's handle on the subprocess that runs its engine."""

import os
import signal
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from nemo_rl.cluster.child_process import ChildDied, ChildProcess
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.quiet import debugging
from nemo_rl.cluster.venvs.build import Interpreter
from nemo_rl.errors import UserError
from nemo_rl.generation.hosted.serve import EngineServer

# The settings of the worker's own process group, and the trainer's allocator settings under both of their names. An
# engine's sleep mode and its ranks' CUDA IPC do not work with `expandable_segments`.
_NOT_INHERITED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCH_GLOO_LAZY_INIT")
_NOT_INHERITED += ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_TAIL_BYTES, _TAIL_LINES = 1 << 16, 30


class EngineProcess:
    """Starts an engine's process, which ends on `close`, when this object is collected, or when this process ends.

    An exception, a crash or a hang there kills the process and raises a `WorkerError` with the end of the engine's
    output. Every later call raises the same error. Only a `UserError` leaves the engine usable.
    """

    def __init__(self, title: str, interpreter: Interpreter | None, variables: dict[str, str]) -> None:
        self._title = title
        self._broken: WorkerError | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        python = interpreter.python if interpreter else sys.executable
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        env["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', '')}"  # kernels are compiled with its ninja
        env |= interpreter.variables if interpreter else {"PYTHONPATH": os.pathsep.join(sys.path)}
        self.child = ChildProcess(EngineServer, python, env | variables, sys.__stderr__ if debugging() else self._log)
        self.close = weakref.finalize(self, self.child.kill)

    def call(self, method: str, *args: Any, limit: tuple[str, float]) -> Any:
        """Run a method of `EngineServer` or of the engine. `limit` is the time-out's recipe key and its seconds."""
        if self._broken:
            raise WorkerError(*self._broken.args)
        # If this call is interrupted, the next one would take its answer for its own.
        self._broken = WorkerError(f"{self._title} was interrupted in `{method}`")
        try:
            result, trace = self.child.call("dispatch", method, args, timeout=limit[1])
        except UserError:
            self._broken = None
            raise
        except TimeoutError:
            raise self._fail(f"hangs: no answer to `{method}` in {limit[1]:g} s ({limit[0]})") from None
        except ChildDied as error:
            how = f"of {signal.Signals(-error.status).name}" if error.status < 0 else f"with status {error.status}"
            raise self._fail(f"died {how} in `{method}`") from None
        if trace:  # its ranks may no longer agree, so it is not used again
            raise self._fail(f"failed in `{method}`:\n{trace}")
        self._broken = None
        return result

    def _fail(self, what: str) -> WorkerError:
        self.close()
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _TAIL_BYTES))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        tail = "\nIts last output (NRL_LOG_LEVEL=DEBUG shows all):\n" + "\n".join(lines[-_TAIL_LINES:]) if lines else ""
        self._broken = WorkerError(f"{self._title} {what}{tail}")
        return WorkerError(*self._broken.args)
