"""Overlaps the data-parallel collectives of Megatron's buffers with the passes, one bucket at a time.

The buckets and the collectives are Megatron's. Its own rules for starting them assume that each step has a backward
pass, and that a weight is read only by its own module's `forward`, which is not so for the head and the adapters.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn


class Overlap:
    """Starts and awaits the collectives of `buffered`, a `DistributedDataParallel`, as far as it is set to overlap."""

    def __init__(self, buffered: Any, reduces: bool) -> None:
        self._buffered, self._reduces = buffered, reduces
        # The dense and the experts' buckets have their own process groups. Each list is in the backward pass's order.
        queues = buffered.bucket_groups, buffered.expert_parallel_bucket_groups
        self._buckets = [bucket for queue in queues for bucket in queue]
        self._last = False
        self._arrived: Counter[Any] = Counter()  # how many gradients each bucket has had in this backward pass
        self._expected = Counter({bucket: len(bucket.params) for bucket in self._buckets})
        self._observed = False  # whether a whole pass has shown which parameters get several gradients
        for queue in queues:
            for bucket in queue:
                bucket.register_grad_ready = partial(self._gradient_arrived, queue, bucket)
        if buffered.ddp_config.overlap_param_gather:
            buffered.disable_forward_pre_hook(param_sync=False)
            model = buffered.module
            for block in filter(None, [getattr(model, "embedding", None), *model.decoder.layers]):
                own = {buffered.param_to_bucket_group[p] for p in block.parameters() if p.requires_grad}
                block.register_forward_pre_hook(lambda *_, own=own: _wait_for_gathers(own), prepend=True)
            model.decoder.layers[-1].register_forward_hook(lambda *_: self.wait_for_weights())

    def begin_backward(self, last: bool) -> None:
        """Call this before each micro-batch's backward pass. `last` says that the step has no other after it."""
        self._observed |= bool(self._arrived)
        self._expected |= self._arrived
        self._arrived, self._last = Counter(), last

    def _gradient_arrived(self, queue: list[Any], bucket: Any, parameter: nn.Parameter, *_: Any) -> None:
        if bucket.grad_reduce_handle is not None:
            raise RuntimeError("a gradient arrived after its bucket's reduction began; set overlap_grad_reduce=false")
        self._arrived[bucket] += 1
        if self._reduces and self._last and self._observed and self._arrived[bucket] == self._expected[bucket]:
            for earlier in queue:  # in one order on all ranks, whichever bucket fills first
                if self._arrived[earlier] < self._expected[earlier]:
                    break
                if earlier.grad_reduce_handle is None:
                    earlier.start_grad_sync()

    def abandon_reduction(self) -> None:
        """Wait for the reductions of a step that is not going to be finished, so that its buffers may be cleared."""
        if self._last and self._reduces and not all(bucket.grad_reduce_finished for bucket in self._buckets):
            self._buffered.finish_grad_sync()  # on all ranks, though some may have started fewer buckets
        self._last = False

    def gather_weights(self) -> None:
        """After an update, start gathering the ranks' shards, in the order in which the forward pass needs them."""
        for bucket in reversed(self._buckets) if self._buffered.ddp_config.overlap_param_gather else ():
            bucket.start_param_sync()

    def wait_for_weights(self) -> None:
        """Call this before the weights are read, written or moved outside a pass. It is not a collective."""
        _wait_for_gathers(self._buckets)


def _wait_for_gathers(buckets: Iterable[Any]) -> None:
    for bucket in buckets:
        if bucket.param_gather_handle is not None:
            bucket.finish_param_sync(skip_next_bucket_dispatch=True)
