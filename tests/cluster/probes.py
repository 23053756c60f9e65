"""Light objects for workers to host, and ways to look at processes."""

import logging
import os
import signal
import threading
import time
import weakref

import psutil
import torch
import torch.distributed as dist

from nemo_rl.cluster import progress

ALIVE = weakref.WeakSet()


class Probe:
    def __init__(self, rank, marker=None):
        self.rank = rank
        self.cycle = self
        ALIVE.add(self)
        if marker:
            weakref.finalize(self, (marker / str(rank.index)).touch)

    def echo(self, value):
        return value

    def apply(self, function, *args):
        return function(self.rank, *args)

    def keep(self, handles):
        self.kept = handles

    def read_kept(self):
        return [handle().mean().item() for handle in self.kept]

    def total(self):
        value = torch.tensor(self.rank.index + 1.0, device=self.rank.device)
        dist.all_reduce(value)
        return value.item()

    def pid(self):
        return os.getpid()

    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()

    def count_alive(self):
        return len(ALIVE)

    def log(self, level, message):
        logging.getLogger("nemo_rl.probe").log(level, message)

    def work(self, seconds):
        """Rank 0 works while the others wait for it."""
        for _ in range(int(seconds * 10) * (self.rank.index == 0)):
            time.sleep(0.1)
            progress.tick()
        return self.total()

    def write_later(self, folder):
        def write():
            while not (folder / "go").exists():
                time.sleep(0.02)
            (folder / str(self.rank.index)).touch()

        threading.Thread(target=write).start()

    def misbehave(self, guilty, how):
        if self.rank.index == guilty:
            if isinstance(how, BaseException):
                raise how
            if isinstance(how, signal.Signals):
                signal.raise_signal(how)
            if how == "exit":
                os._exit(3)
            if how == "sleep":
                sleep_for_ever()
            if how == "return":
                return None
        return self.total()


def sleep_for_ever():
    time.sleep(1e6)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]
