"""The 1F1B pipeline schedule (Narayanan et al., 2021). With one stage it is a plain loop over the micro-batches."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.parallel.collectives import start_transfers
from nemo_rl.parallel.mesh import Mesh


def run_schedule(
    mesh: Mesh,
    count: int,
    boundary: Callable[[int], Tensor],
    forward: Callable[[int, Tensor | None], Tensor],
    backward: bool,
) -> None:
    """Run the forward passes of `count` micro-batches, and with `backward` their backward passes too.

    `forward(index, received)` returns the hidden states for the next stage, or the loss on the last stage.
    `boundary(index)` returns an empty tensor in which to receive hidden states, since micro-batches differ in length
    and cannot share a buffer.
    """

    def exchange(step: int, send: Tensor | None, receive: Tensor | None) -> Tensor | None:
        """Send to and receive from the next (1) or previous (-1) stage in one batch. Two would deadlock NCCL."""
        peer = mesh.stage + step
        if mesh.pp is None or not 0 <= peer < mesh.stages:
            return None
        sends = [] if send is None else [(send.detach().contiguous(), peer)]
        start_transfers(mesh.pp, sends, [] if receive is None else [(receive, peer)])()
        return receive

    def next_input(index: int, send: Tensor | None = None) -> Tensor | None:
        received = exchange(-1, send, boundary(index) if mesh.stage and index < count else None)
        return None if received is None else received.requires_grad_(backward)

    waiting: deque[tuple[Tensor | None, Tensor]] = deque()

    def oldest_backward(send: Tensor | None) -> Tensor | None:
        received, output = waiting.popleft()
        output.backward(exchange(1, send, output.new_empty(output.shape)))
        progress.tick()
        return None if received is None else received.grad

    ahead = mesh.stages - mesh.stage - 1 if backward else count
    received = next_input(0)
    for index in range(count):
        output = forward(index, received)
        progress.tick()
        if backward:
            waiting.append((received, output))
        if index < ahead:
            exchange(1, output, None)
            received = next_input(index + 1)
        else:
            received = next_input(index + 1, send=oldest_backward(send=output))
    while waiting:
        exchange(-1, oldest_backward(send=None), None)
