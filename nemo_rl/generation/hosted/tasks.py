"""A base class for engines whose library generates in the background and streams each job's tokens through asyncio."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Awaitable
from typing import Any

from nemo_rl.generation.engine import Engine, Job, Launch, Output


class TaskEngine(Engine):
    """An `Engine` that runs one asyncio task for each job. A subclass sets `loop` and implements `generate`."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.outputs: list[Output] = []
        self.last_activity = time.time()
        """The last time at which the library reported anything, or was idle."""

    @abstractmethod
    async def generate(self, job: Job) -> None:
        """Submit the job to the library, and append its tokens to `outputs` until it ends."""

    def add(self, job: Job) -> None:
        self.last_activity = self.last_activity if self.tasks else time.time()
        self.tasks[job.id] = self.loop.create_task(self.generate(job))

    def step(self) -> list[Output]:
        """Let the tasks run briefly and return their outputs. Raises if one has failed or the library is silent."""
        self.run(asyncio.sleep(0.01))
        for number in [number for number, task in self.tasks.items() if task.done()]:
            self.tasks.pop(number).result()
        outputs, self.outputs = self.outputs, []
        self.last_activity = time.time() if outputs else self.last_activity
        if time.time() - self.last_activity > self.launch.patience_s:
            raise TimeoutError(f"no word from the scheduler in {self.launch.patience_s:g} s (cluster.hang_timeout_s)")
        return outputs

    def run(self, work: Awaitable[Any]) -> None:
        self.loop.run_until_complete(work)
