"""The inside of a process that runs many calls of one function at once: an agent's episodes, or calls of tools.

It needs only the standard library and psutil, since it also runs in the environments of other people's packages.
"""

import asyncio
import contextlib
import functools
import inspect
import pickle
import pkgutil
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from nemo_rl import plugins
from nemo_rl.environments.agents.reaper import reaping
from nemo_rl.errors import UserError, shortened

MAX_THREADS = 8192
POLL_S = 0.01
"""How long the driver waits for results before it comes back with new calls."""
STUCK_AFTER_S = 2.0


class CallResult(NamedTuple):
    """What a call returned, or why it failed. A `fatal` failure is a mistake in the recipe, and ends the run."""

    value: Any = None
    error: str | None = None
    fatal: bool = False


class CallFailed(Exception):
    """One call has failed. The message is the whole reason, and continues "the agent ..."."""


async def called(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Call a function of either kind. A plain one gets a thread, and a cancellation then waits for that thread."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    thread = asyncio.get_running_loop().run_in_executor(None, functools.partial(function, **arguments))
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)  # or asyncio would print what it raises
        raise
    return await result if inspect.isawaitable(result) else result


class Host:
    """Runs the calls on one event loop in the main thread, where libraries can set signal handlers.

    `ChildProcess` calls the other methods from a second thread, so they answer even while a call blocks the loop.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # asyncio's own limit is a few threads for each core, which would make tools that only wait take turns.
        self._loop.set_default_executor(futures.ThreadPoolExecutor(MAX_THREADS))
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._finished: queue.SimpleQueue[tuple[int, CallResult]] = queue.SimpleQueue()
        self._cancelled_at: dict[int, float] = {}
        self._open: set[int] = set()
        self._stopping = asyncio.Event()

    def main(self) -> None:
        asyncio.set_event_loop(self._loop)
        while True:
            # One of these in a task that a user's code has started would otherwise end every episode.
            with contextlib.suppress(SystemExit):
                self._loop.run_forever()

    def start(self, start: str, settings: dict[str, Any]) -> Any:
        """Enter the async context manager that `start` names, and return the `description` of the function it gives."""
        ready: futures.Future[Callable[..., Any]] = futures.Future()

        async def hold() -> None:  # anyio's context managers must be left in the task that entered them
            try:
                with reaping():
                    async with pkgutil.resolve_name(start)(settings) as function:
                        ready.set_result(function)
                        await self._stopping.wait()
            except BaseException as error:
                if not ready.done():
                    ready.set_exception(error)

        self._held = asyncio.run_coroutine_threadsafe(hold(), self._loop)
        if (error := ready.exception()) is not None:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error if isinstance(error, UserError) else UserError(f"starting it raised {plugins.describe(error)}")
        self._function = ready.result()
        return getattr(self._function, "description", None)

    def exchange(self, new: dict[int, bytes], cancelled: list[int]) -> tuple[dict[int, CallResult], bool]:
        """Start calls from their pickled arguments, and cancel others.

        Return those that have ended, and whether a cancelled one is still running.
        """
        self._open |= new.keys()
        self._cancelled_at |= dict.fromkeys(self._open.intersection(cancelled), time.monotonic())
        if new or cancelled:
            self._loop.call_soon_threadsafe(self._update, new, cancelled)
        finished = {}
        with contextlib.suppress(queue.Empty):
            while True:
                number, finished[number] = self._finished.get(timeout=0 if finished else POLL_S)
                self._open.discard(number)
                self._cancelled_at.pop(number, None)
        return finished, any(time.monotonic() - since > STUCK_AFTER_S for since in self._cancelled_at.values())

    def stop(self) -> None:
        """Leave the context manager, so that it ends its servers, unless a call is blocking the loop."""
        heard = threading.Event()
        self._loop.call_soon_threadsafe(lambda: (heard.set(), self._stopping.set()))
        if heard.wait(STUCK_AFTER_S):
            self._held.result()

    def _update(self, new: dict[int, bytes], cancelled: list[int]) -> None:
        for number, arguments in new.items():
            self._tasks[number] = self._loop.create_task(self._run(number, arguments))
        for number in self._tasks.keys() & cancelled:
            self._loop.call_soon(self._tasks[number].cancel)  # after its first step, so that it reports

    async def _run(self, number: int, arguments: bytes) -> None:
        try:
            outcome = CallResult(await called(self._function, **pickle.loads(arguments)))
        except (UserError, CallFailed) as error:
            outcome = CallResult(error=str(error), fatal=isinstance(error, UserError))
        except BaseException as error:
            outcome = CallResult(error=f"raised {shortened(plugins.describe(error), 1000)}")
        del self._tasks[number]
        self._finished.put((number, outcome))
