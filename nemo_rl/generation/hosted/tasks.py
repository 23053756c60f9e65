"""An `Engine` over a library that works on between our calls, and reports on each job to an asyncio task."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Awaitable
from typing import Any

from nemo_rl.generation.engine import Engine, Job, Launch, Output


class TaskEngine(Engine):
    loop: asyncio.AbstractEventLoop

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.outputs: list[Output] = []
        self.heard = time.time()
        """When the library last gave a sign of life, or had no reason to."""

    @abstractmethod
    async def generate(self, job: Job) -> None:
        """Append to `outputs` until the job ends."""

    def add(self, job: Job) -> None:
        self.heard = self.heard if self.tasks else time.time()
        self.tasks[job.id] = self.loop.create_task(self.generate(job))

    def step(self) -> list[Output]:
        self.run(asyncio.sleep(0.01))
        for number in [number for number, task in self.tasks.items() if task.done()]:
            self.tasks.pop(number).result()
        outputs, self.outputs = self.outputs, []
        self.heard = time.time() if outputs else self.heard
        if time.time() - self.heard > self.launch.patience_s:
            raise TimeoutError(f"no word from the scheduler in {self.launch.patience_s:g} s (cluster.hang_timeout_s)")
        return outputs

    def run(self, work: Awaitable[Any]) -> None:
        self.loop.run_until_complete(work)
