"""Calls the methods of an object that lives in a subprocess, with a deadline on each call.

Scorer processes and hosted generation engines both use this protocol. The parent sends a pickled `(method, args)` over
a socket pair, and the child answers with a pickled `(user_error, result)`. The child is a plain subprocess, because
`multiprocessing` would either fork a parent full of threads or import the parent's main module, and torch with it.
"""

import contextlib
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import wait
from typing import IO, Any

import psutil

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError

_POLL_S, _EXIT_S, _MAX_TRANSFER_S = 0.5, 5.0, 3600.0
_MAIN = f"import sys; sys.path[:] = sys.argv[3:] or sys.path; from {__name__} import serve; serve(*sys.argv[1:3])"
# The read returns when the parent is gone, however it ended. A thread in the child could not do this job while sympy,
# say, holds the GIL, and PR_SET_PDEATHSIG fires as soon as the thread that started the child ends.
_WATCHDOG = "read _; kill -s KILL -- -$$"


class ChildDied(Exception):
    """The child ended during a call. `status` is its exit status, or minus the number of the signal that killed it."""

    def __init__(self, status: int) -> None:
        self.status = status

    def __str__(self) -> str:
        return f"died of signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"


class ChildProcess:
    """A subprocess that holds one instance of `server`, a class whose constructor takes no arguments.

    The child shares a new process group with a watchdog shell. Ctrl-C therefore does not reach it, and the watchdog
    kills the whole group when this process ends, even by SIGKILL. Only one thread may call at a time.

    Args:
        python: another environment's interpreter. By default the child has this interpreter and its `sys.path`.
        env: the child's environment variables. By default it inherits them.
        output: the file for the child's stdout and stderr. By default it inherits them.
    """

    def __init__(
        self, server: type, python: str | None = None, env: dict[str, str] | None = None, output: IO[Any] | None = None
    ) -> None:
        self._disconnected = False
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)
        arguments = [str(theirs.fileno()), f"{server.__module__}:{server.__name__}", *([] if python else sys.path)]
        with theirs:
            self.popen = subprocess.Popen(
                [python or sys.executable, "-P", "-u", "-c", _MAIN, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        """Run a method of the server and return its result.

        Raises:
            UserError: the method raised one. The child can take further calls. Any other exception ends the child.
            TimeoutError: no answer came within `timeout` seconds, and the child has been killed.
            ChildDied: the child ended before it answered.
        """
        request = pickle.dumps((method, args))
        try:
            self._socket.settimeout(min(timeout, _MAX_TRANSFER_S))
            self._socket.sendall(request)
            # Polls are counted instead of reading a clock, so that time for which we were suspended is no hang.
            while not wait([self._socket], min(timeout, _POLL_S)):
                if self.popen.poll() is not None:  # a process that it forked may still hold the socket open
                    raise EOFError
                if (timeout := timeout - _POLL_S) <= 0:
                    raise TimeoutError
                progress.tick()  # this call has its own deadline, so the driver need not time it
            user_error, result = pickle.load(self._replies)
        except TimeoutError:
            self.kill()
            raise
        except (OSError, EOFError, pickle.UnpicklingError, ValueError):  # the last if another thread has called `kill`
            raise ChildDied(self.kill(0 if self._disconnected else _EXIT_S)) from None
        if user_error is not None:
            raise UserError(user_error)
        return result

    def disconnect(self) -> None:
        """Wake a thread that waits in `call`, and let an idle child exit in the usual way, flushing its files."""
        self._disconnected = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def kill(self, grace: float = 0) -> int:
        """Give the child `grace` seconds to exit, then kill it and its descendants. Returns its exit status."""
        descendants = []
        try:
            self.popen.wait(grace)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self.popen.pid).children(recursive=True)
        if self._watchdog.returncode is None:  # until it is reaped, no other group can have this id
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        for process in (self.popen, *descendants):  # some may have left the group
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._replies.close()
        self._socket.close()
        return self.popen.wait()


def serve(descriptor: str, server_name: str) -> None:
    """Create the child's server, and answer calls. A server that has a `main` method keeps the main thread for it."""
    del sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    server = pkgutil.resolve_name(server_name)()
    parent = socket.socket(fileno=int(descriptor))
    if not hasattr(server, "main"):
        return _answer(server, parent)

    def answer_and_exit() -> None:
        try:
            _answer(server, parent)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    threading.Thread(target=answer_and_exit, daemon=True).start()
    server.main()


def _answer(server: Any, parent: socket.socket) -> None:
    """Call the server's methods until the parent disconnects."""
    with contextlib.suppress(EOFError, ConnectionError), parent, parent.makefile("rb") as requests:
        while True:
            method, args = pickle.load(requests)
            try:
                reply = None, getattr(server, method)(*args)
            except UserError as error:
                reply = str(error), None
            parent.sendall(pickle.dumps(reply))
