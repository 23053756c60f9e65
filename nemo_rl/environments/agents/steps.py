"""Runs the steps of an environment class side by side, for a recipe that sets `env.<name>.max_concurrency`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent import futures
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.agents.pool import TICK_S, HostPool, Program
from nemo_rl.environments.pool import ScoringFailure, Setup
from nemo_rl.errors import UserError


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Callable[..., Any]]:
    """Construct the class once. Each step gets a thread, and one that is async is awaited on the process's loop."""
    environment, loop = settings["setup"](), asyncio.get_running_loop()
    environment.run_coroutine = lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    yield lambda item: environment(item)


class ConcurrentPool:
    """Has the methods of `ScorerPool`, but each of its processes works on many items at once."""

    def __init__(self, key: str, setup: Setup, config: EnvConfig, timeout: float) -> None:
        self.size, self._timeout = config.max_concurrency or 1, timeout
        program = Program(f"{__name__}:start", {"setup": setup})
        self._hosts = HostPool(key, program, config.num_workers or 1, config.startup_timeout_seconds)
        self._threads = futures.ThreadPoolExecutor(self.size, key)

    def map(self, items: Iterable[Any]) -> list[Any]:
        return list(self._threads.map(self._run, items))

    def close(self) -> None:
        self._hosts.close()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, item: Any) -> Any:
        call = self._hosts.submit(item=item)
        while futures.wait([call.outcome], TICK_S).not_done:
            if self._hosts.charge(call, self._timeout):
                return ScoringFailure(f"took over {self._timeout:g} s")
        outcome = call.outcome.result()
        if outcome.fatal:
            raise UserError(outcome.error)
        return ScoringFailure(outcome.error) if outcome.error else outcome.value
