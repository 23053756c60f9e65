"""The object inside an engine's process, which creates the `Engine` and runs the generation worker's calls on it."""

import time
import traceback
from typing import Any

from nemo_rl import plugins
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine, Job, Launch, Output

SLICE_S = 0.25
"""How long an engine decodes before it answers its worker, and so can take new jobs or a refit."""
_LOCKSTEP_STEPS = 8


class EngineServer:
    """Runs one `Engine` on behalf of an `EngineProcess`."""

    def dispatch(self, method: str, args: tuple[Any, ...]) -> tuple[Any, str | None]:
        """Run a method of this class, or else of the engine. Returns its result, and the traceback if it raised."""
        try:
            return getattr(self if method in ("start", "advance") else self.engine, method)(*args), None
        except UserError:
            raise
        except Exception:
            return None, traceback.format_exc().rstrip()

    def start(self, name: str, launch: Launch, lockstep: bool) -> None:
        """Create the engine. `lockstep` means that it is one of several SPMD processes that must step together."""
        self.engine: Engine = plugins.load(name, "generation.backend")(launch)
        self._lockstep = lockstep
        self._jobs: set[int] = set()

    def advance(self, jobs: list[Job], aborted: list[int]) -> list[Output]:
        """Abort and add jobs, then step the engine for `SLICE_S` seconds or until it has no jobs left.

        Processes in lockstep take a fixed number of steps instead, since their clocks would disagree.
        """
        if aborted:
            self.engine.abort(aborted)
        for job in jobs:
            self.engine.add(job)
        self._jobs = self._jobs.difference(aborted).union(job.id for job in jobs)
        outputs, steps, deadline = [], 0, time.monotonic() + SLICE_S
        while self._jobs and (steps < _LOCKSTEP_STEPS if self._lockstep else time.monotonic() < deadline):
            outputs += (new := self.engine.step())
            self._jobs -= {output.id for output in new if output.done}
            steps += 1
        return outputs
