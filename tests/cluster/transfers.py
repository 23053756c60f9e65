"""Both sides of a transfer without a model. Tensor `i` is filled with `i`, and is a bucket of its own."""

import gc

import torch
import torch.distributed as dist

from nemo_rl.cluster import transfer
from nemo_rl.cluster.packed import BufferLayout
from tests.cluster.probes import Probe

COUNT = 24


def nothing(rank, index):
    pass


class Side:
    """`before(rank, i)` runs before tensor `i` is gathered or loaded."""

    def __init__(self, rank, before):
        self.rank, self.before, self.sent, self.loaded = rank, before, [], {}

    def send(self, planned, together):
        def gather(name, to):
            self.before(self.rank.index, int(name))
            if together:
                dist.barrier()
            self.sent += [int(name)] * (not together or to == self.rank.index)
            return tensor(int(name)) if not together or to == self.rank.index else torch.zeros(1)

        transfer.send(planned, self.rank, gather)

    def receive(self, planned):
        def load(tensors):
            for name, value in tensors.items():
                self.before(self.rank.index, int(name))
                self.loaded[int(name)] = value

        transfer.receive(planned, self.rank, load)

    def outcome(self):
        return self.sent, self.loaded


def tensor(index):
    """Of odd sizes and two dtypes, and not contiguous."""
    return (torch.arange(3 * (index + 1)) + index).to([torch.bfloat16, torch.int64][index % 2]).view(3, -1).T


def run(senders, receivers, gathering=nothing, loading=nothing, pipeline=False, order=iter):
    """Transfer the tensors, check what arrived, and return the tensors that each sender sent.

    With `pipeline`, each sender is a stage of its own. `order` rearranges the buckets.
    """
    layouts = [BufferLayout.of({str(index): tensor(index)}) for index in range(COUNT)]
    size = 1 if pipeline else senders.size
    stages = [(range(at, at + size), layouts[at :: senders.size // size]) for at in range(0, senders.size, size)]
    trainer, engine = senders.create(Side, gathering), receivers.create(Side, loading)
    buckets = list(order(transfer.take_turns(stages, size)))
    source = transfer.Supply(senders, buckets, lambda planned: trainer.call("send", planned, not pipeline))
    transfer.run(source, receivers, lambda planned: engine.call("receive", planned))
    for _, loaded in engine.call("outcome"):
        torch.testing.assert_close(loaded, {index: tensor(index) for index in range(COUNT)}, rtol=0, atol=0)
    return [sent for sent, _ in trainer.call("outcome")]


def assert_refitted(generator, trainer):
    """Every worker's built-in engine has, bit for bit, what the first ranks of the trainer's stages gather."""
    remote, expected = generator._remote, {}
    for kind in ("base", "adapter") if trainer.lora.enabled else ("refit",):
        expected |= {name: value for bucket in trainer.tensors(kind) for name, value in bucket.items()}

    def replica_tensors(rank, key):
        gc.unfreeze()  # Megatron's workers hide from the collector what existed when they imported it
        (host,) = [one for one in gc.get_objects() if type(one).__name__ == "WorkerHost"]
        return {name: tensor.detach() for name, tensor in host._objects[key]._engine.replica.tensors.items()}

    if remote.local:
        copies = [remote.local._engine.replica.tensors] if remote.local._engine.replica else []
    else:
        copies = generator._group.create(Probe).call("apply", replica_tensors, remote._key)
    for tensors in copies:
        torch.testing.assert_close(tensors, expected, rtol=0, atol=0, check_device=False)
