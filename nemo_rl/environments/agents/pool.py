"""The driver's side of the processes that run agents and tools. One that dies or is stuck is replaced."""

import itertools
import os
import pickle
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.cluster.child_process import ChildDied, ChildProcess
from nemo_rl.cluster.network import raise_open_files_limit
from nemo_rl.cluster.venvs.build import Interpreter
from nemo_rl.environments.agents.host import CallResult, Host
from nemo_rl.errors import RunError, UserError

TICK_S = 0.25
"""A caller counts a call's time in ticks instead of reading a clock, so that time spent suspended is no hang."""
_ANSWER_S, _STOP_S = 120.0, 20.0
_numbers = itertools.count()


@dataclass(frozen=True)
class Program:
    """What a process runs. `start` names an async context manager, which is given `settings` and yields the function.

    `interpreter` is that of another worker environment.
    """

    start: str
    settings: dict[str, Any]
    interpreter: Interpreter | None = None


@dataclass(eq=False)
class HostedCall:
    """One call of a program's function. `outcome` is running once a process that has started up has been sent it."""

    arguments: dict[str, Any]
    number: int = field(default_factory=_numbers.__next__)
    outcome: Future[CallResult] = field(default_factory=Future)
    seconds: float = 0.0


class HostPool:
    """Spreads calls over `size` processes, each of which runs all of its calls at once. Any thread may use it.

    The processes start here, so that a mistake shows before any weights load. `key` is the recipe key for messages.
    """

    def __init__(self, key: str, program: Program, size: int, startup_timeout: float) -> None:
        self._key, self._program, self._startup_timeout = key, program, startup_timeout
        self._lock, self._closed = threading.Lock(), False
        raise_open_files_limit()  # which the processes inherit
        self._processes = [self._new() for _ in range(size)]
        self._retired: list[_HostProcess] = []
        try:
            self.description, *_ = [process.started.result() for process in self._processes]
        except BaseException:
            self.close()
            raise

    def submit(self, **arguments: Any) -> HostedCall:
        call = HostedCall(arguments)
        with self._lock:
            if self._closed:
                raise RunError(f"{self._key} has been closed")
            slot = call.number % len(self._processes)
            while not self._processes[slot].take(call):
                self._retired = [p for p in (*self._retired, self._processes[slot]) if p.thread.is_alive()]
                self._processes[slot] = self._new()
        return call

    def charge(self, call: HostedCall, timeout: float) -> bool:
        """Add a tick to a call's time. If that exceeds `timeout`, cancel the call and return true."""
        call.seconds += TICK_S * call.outcome.running()
        if overdue := call.seconds > timeout:
            self.cancel(call)
        return overdue

    def cancel(self, call: HostedCall) -> None:
        """Give up on a call. If it does not then end, its process is killed once its other calls have ended."""
        for process in (*self._processes, *self._retired):
            process.cancel(call)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in (*self._processes, *self._retired):
            process.close()

    def _new(self) -> "_HostProcess":
        return _HostProcess(self._key, self._program, self._startup_timeout)


class _HostProcess:
    """One process, and the thread that exchanges calls and outcomes with it while any call is open."""

    def __init__(self, key: str, program: Program, startup_timeout: float) -> None:
        self._key, self._news = key, threading.Condition()  # guards the next six
        self._unsent: list[HostedCall] = []
        self._open: dict[int, HostedCall] = {}
        self._cancelled: list[int] = []
        self._unended: set[int] = set()  # cancelled calls, of which the process has yet to report the end
        self._retired = self._closing = False
        self.started: Future[Any] = Future()
        python, variables = (own.python, own.variables) if (own := program.interpreter) else (None, {})
        self._child = ChildProcess(Host, python, _environment() | variables)
        self.thread = threading.Thread(target=self._run, args=(program, startup_timeout), name=key, daemon=True)
        self.thread.start()

    def take(self, call: HostedCall) -> bool:
        """Queue a call, unless this process takes no more."""
        with self._news:
            if not self._retired:
                self._unsent.append(call)
                self._news.notify()
            return not self._retired

    def cancel(self, call: HostedCall) -> None:
        with self._news:
            if call in self._unsent:
                self._unsent.remove(call)
            elif self._open.pop(call.number, None):
                self._cancelled.append(call.number)
                self._unended.add(call.number)

    def close(self) -> None:
        with self._news:
            self._closing = True
            self._news.notify()
        if not self.started.done():
            self._child.disconnect()
        self.thread.join(_STOP_S)
        self._child.disconnect()
        self.thread.join()

    def _run(self, program: Program, startup_timeout: float) -> None:
        failure = CallResult(error="was closed")
        try:
            self.started.set_result(self._child.call("start", program.start, program.settings, timeout=startup_timeout))
            while self._exchange():
                pass
            self._child.call("stop", timeout=_STOP_S)
        except TimeoutError:
            failure = CallResult(error="lost its process, which stopped answering")
            slow = f"it took over {startup_timeout:g} s to start; raise {self._key}.startup_timeout_seconds"
            self._fail_to_start(slow)
        except ChildDied as error:
            failure = CallResult(error=f"lost its process, which {error}")
            self._fail_to_start(f"its process {error} while it was starting")
        except Exception as error:
            failure = CallResult(error=f"{self._key}: {error}", fatal=True)
            self._fail_to_start(str(error))
        finally:
            with self._news:
                self._retired = True
                lost, self._unsent, self._open = [*self._unsent, *self._open.values()], [], {}
            for call in lost:
                call.outcome.set_result(failure)
            self._child.kill()

    def _fail_to_start(self, reason: str) -> None:
        if not self.started.done():
            self.started.set_exception(UserError(reason if reason.startswith(self._key) else f"{self._key}: {reason}"))

    def _exchange(self) -> bool:
        """Wait for work, and exchange it for outcomes. Returns whether the process is still needed."""
        with self._news:
            if self._retired and not (self._unsent or self._open):
                return False
            self._news.wait_for(lambda: self._unsent or self._open or self._unended or self._closing)
            if self._closing:
                return False
            new, cancelled, self._unsent, self._cancelled = self._unsent, self._cancelled, [], []
            for call in new:
                call.outcome.set_running_or_notify_cancel()
                self._open[call.number] = call
        # A group's episodes share their row, and in one pickle they would still do so when one of them changes it.
        arguments = {call.number: pickle.dumps(call.arguments) for call in new}
        outcomes, stuck = self._child.call("exchange", arguments, cancelled, timeout=_ANSWER_S)
        with self._news:
            self._retired |= stuck
            self._unended -= outcomes.keys()
            ended = [self._open.pop(number) for number in outcomes.keys() & self._open.keys()]
        for call in ended:
            call.outcome.set_result(outcomes[call.number])
        return True


def _environment() -> dict[str, str]:
    """Keep requests to the endpoint away from a proxy, and openai-agents from uploading every episode as a trace."""
    direct = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1,localhost"]))
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1", **os.environ, "no_proxy": direct, "NO_PROXY": direct}
