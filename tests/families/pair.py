"""Two gloo workers that can be replaced at once after a failure, which ends a group on Ray for good."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from nemo_rl.cluster.interface import Rank, WorkerError
from nemo_rl.cluster.network import stay_on_loopback

TIMEOUT_S = 40


class Pair:
    """A `WorkerGroup` that holds one object at a time, and is also that object's `Remote`."""

    size, device_type, store, local = 2, "cpu", None, None

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "nemo_rl.training.backends.automodel.worker"])
        self._workers = {}

    def create(self, factory, *args):
        if not self._workers:
            self._folder = tempfile.TemporaryDirectory()
            for rank in range(self.size):
                ours, theirs = self._context.Pipe()
                process = self._context.Process(target=_serve, args=(rank, self._folder.name, theirs), daemon=True)
                process.start()
                self._workers[ours] = process
        self.call(factory, *args)
        return self

    def call(self, method, *args):
        return self.scatter(method, [args] * self.size)

    def scatter(self, method, args):
        for pipe, own in zip(self._workers, args, strict=True):
            pipe.send_bytes(pickle.dumps((method, own)))  # not `send`, which would put each tensor in shared memory
        results, deadline = {}, time.monotonic() + TIMEOUT_S
        try:
            while len(results) < self.size:
                if not (ready := wait(self._workers.keys() - results.keys(), deadline - time.monotonic())):
                    raise WorkerError(f"{method} hung")
                results[ready[0]] = result = pickle.loads(ready[0].recv_bytes())
                if isinstance(result, WorkerError):
                    raise result
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._workers]

    def close(self):
        for process in self._workers.values():
            process.kill()
            process.join()
        self._workers = {}


def _serve(rank, folder, pipe):
    torch.set_num_threads(1)
    stay_on_loopback()
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", Pair.size), rank=rank, world_size=Pair.size)
    held = None
    while True:
        method, args = pickle.loads(pipe.recv_bytes())
        try:
            if callable(method):
                held, result = method(Rank(rank, Pair.size, torch.device("cpu")), *args), None
            else:
                result = getattr(held, method)(*args)
        except Exception:
            result = WorkerError(traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))
