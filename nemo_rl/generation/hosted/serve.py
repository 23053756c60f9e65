"""An engine's process: `python -m nemo_rl.generation.hosted.serve FD PARENT` answers calls on the socket FD."""

import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from nemo_rl import plugins
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine, Job, Launch, Output

SLICE_S = 0.25
_LOCKSTEP_STEPS = 8


class Server:
    def __init__(self, name: str, launch: Launch, lockstep: bool) -> None:
        self.engine: Engine = plugins.load(name, "policy.generation.backend")(launch)
        self._lockstep = lockstep
        self._jobs: set[int] = set()

    def advance(self, jobs: list[Job], aborted: list[int]) -> list[Output]:
        """Work for a moment. Processes in lockstep count steps, since their clocks would disagree."""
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


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_follow, args=[int(sys.argv[2])], daemon=True).start()
    server: Any = None
    while True:
        method, args = connection.recv()
        try:
            if server is None:
                server, result = Server(*args), None
            else:
                result = getattr(server if method == "advance" else server.engine, method)(*args)
            connection.send(("done", result))
        except UserError as error:
            connection.send(("refused", str(error)))
        except Exception:
            connection.send(("failed", traceback.format_exc().rstrip()))


if __name__ == "__main__":
    main()
