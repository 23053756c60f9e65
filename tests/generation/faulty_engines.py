"""Engines that go wrong after their first token."""

import signal
import sys
import time

from nemo_rl.generation.engine import Engine, Output


class Faulty(Engine):
    job, steps = None, 0

    def load(self, bucket):
        bucket.open(0)

    def add(self, job):
        self.job = job

    def abort(self, ids):
        pass

    def step(self):
        self.steps += 1
        return [Output(self.job.id, [5], [-1.0], False)] if self.steps == 1 else self.fail()


class Crashes(Faulty):
    def fail(self):
        print("an illegal memory access was encountered", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGSEGV)


class Raises(Faulty):
    def fail(self):
        raise MemoryError("no free blocks")


class Hangs(Faulty):
    def fail(self):
        time.sleep(600)
