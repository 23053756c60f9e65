"""Ring attention: keys and values are passed round the context-parallel ranks. One worker is a ring of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl.batch import to_device
from nemo_rl.kernels.attention import blockwise
from nemo_rl.kernels.attention.blocks import AttentionSpan, Block, TokenShard, blocks, bundles, staircase
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.cpu import attention
from nemo_rl.parallel.collectives import start_transfers

_CPU_CAUSAL = 160


class RingAttention:
    """Computes attention from this rank's queries to the keys of every rank's shard of a packed sequence."""

    def __init__(
        self,
        attention_spans: Sequence[AttentionSpan],
        shards: Sequence[TokenShard],
        group: ProcessGroup | None,
        device: torch.device,
        implementation: str | None = None,
    ) -> None:
        self.attention_spans, self._shards, self._group = list(attention_spans), shards, group
        self._rank = group.rank() if group else 0
        self._positions = [to_device(torch.tensor(shard.positions), device) for shard in shards]
        self._planned: dict[tuple[int, int | None, str], tuple[list[blockwise.KernelCall], list[Block]]] = {}
        self.size, self.implementation = len(shards), implementation

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend with [1, heads, tokens, dim] inputs, and return an output of that layout.

        `sinks` has, for each head, the score of one more key that every query sees, and whose value is zero.
        """
        output: Any = _RingAttention.apply(query, key, value, sinks, self, spec)
        return output

    def calls(self, hop: int, spec: AttentionSpec, kernel: blockwise.Kernel) -> Iterator[blockwise.KernelCall]:
        """Yield the kernel calls for the keys that this rank has after `hop` hops. Masks are made on demand."""
        source = (self._rank - hop) % self.size
        if (name := (source, spec.window, kernel)) not in self._planned:
            own, other = self._shards[self._rank], self._shards[source]
            found = blocks(self.attention_spans, own, other, spec.window, kernel == "tiles", kernel == "varlen")
            unmasked = [block for block in found if block.kind in ("full", "causal")]
            if kernel == "cpu":  # it takes keys 512 at a time, and so computes much of what a causal block hides
                unmasked = [part for block in unmasked for part in staircase(block, _CPU_CAUSAL)]
            if kernel == "varlen":
                calls = [blockwise.KernelCall.of(bundle, self._positions[0].device) for bundle in bundles(unmasked)]
            elif kernel == "compiled":
                rows = [
                    (b.queries.start, b.queries.stop, 0, b.keys.start, b.keys.stop, b.kind == "causal")
                    for b in unmasked
                ]
                calls = [blockwise.KernelCall(slice(None), slice(None), kernel, bounds=(attention.table(rows),))]
            else:
                calls = [blockwise.KernelCall(b.queries, b.keys, kernel, b.kind == "causal") for b in unmasked]
            self._planned[name] = calls, [block for block in found if block.kind in ("masked", "ahead")]
        calls, masked = self._planned[name]
        yield from calls
        for block in masked:
            gap = self._positions[self._rank][block.queries, None] - self._positions[source][block.keys]
            keep = (gap >= 0) & (gap < spec.window) if spec.window else gap >= 0
            yield blockwise.KernelCall(
                block.queries, block.keys, "tiles", keep=gap < 0 if block.kind == "ahead" else keep
            )

    def pass_on(self, tensors: Sequence[Tensor], needed: bool = True) -> Callable[[], Sequence[Tensor]]:
        """Start handing tensors to the next rank. Returns a function that waits for the previous rank's."""
        if self._group is None or not needed:
            return lambda: tensors
        sends = [(tensor.contiguous(), (self._rank + 1) % self.size) for tensor in tensors]
        receives = [(torch.empty_like(tensor), (self._rank - 1) % self.size) for tensor, _ in sends]
        wait = start_transfers(self._group, sends, receives)

        def arrived() -> Sequence[Tensor]:
            wait()
            sends.clear()  # they had to stay alive until now
            return [tensor for tensor, _ in receives]

        return arrived


class _RingAttention(torch.autograd.Function):
    """Saves only this rank's keys and values. The backward pass sends them round again, with their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        ring: RingAttention,
        spec: AttentionSpec,
    ) -> Tensor:
        kernel = blockwise.choose(query, value, spec, ring.implementation)
        _, heads, tokens, _ = query.shape
        # This is the layout that the output projection reads, so both save the same tensor for the backward pass.
        output = query.new_zeros(1, tokens, heads, value.shape[-1], dtype=torch.float32).transpose(1, 2)
        lse = query.new_full((1, heads, tokens), -torch.inf, dtype=torch.float32)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        keys, values = key, value
        for hop in range(ring.size):
            arrived = ring.pass_on([keys, values], needed=hop + 1 < ring.size)
            for call in ring.calls(hop, spec, kernel):
                if call.kernel == "compiled":
                    attention.forward(query, keys, values, output, lse, call.bounds[0], spec.scale)
                    continue
                q, k = call.queries, call.keys
                part, part_lse = blockwise.forward(query[:, :, q], keys[:, :, k], values[:, :, k], call, spec)
                output[:, :, q] = output[:, :, q].lerp_(part.float(), (part_lse - lse[:, :, q]).sigmoid().unsqueeze(-1))
                lse[:, :, q] = torch.logaddexp(lse[:, :, q], part_lse)
            keys, values = arrived()
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.ring, ctx.spec, ctx.kernel = ring, spec, kernel
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, lse, sinks = ctx.saved_tensors
        ring: RingAttention = ctx.ring
        grad_query, grad_keys, grad_values = (torch.zeros_like(x, dtype=torch.float32) for x in (query, keys, values))
        for hop in range(ring.size):
            arrived = ring.pass_on([keys, values], needed=hop + 1 < ring.size)
            for call in ring.calls(hop, ctx.spec, ctx.kernel):
                if call.kernel == "compiled":
                    saved, totals = (query, keys, values, output, lse), (grad_query, grad_keys, grad_values)
                    attention.backward(saved, grads[0], totals, call.bounds[0], ctx.spec.scale)
                    continue
                q, k = call.queries, call.keys
                inputs = query[:, :, q], keys[:, :, k], values[:, :, k]
                parts = blockwise.backward(grads[0][:, :, q], inputs, output[:, :, q], lse[:, :, q], call, ctx.spec)
                grad_query[:, :, q] += parts[0]
                grad_keys[:, :, k] += parts[1]
                grad_values[:, :, k] += parts[2]
            keys, values = arrived()
            grad_keys, grad_values = ring.pass_on([grad_keys, grad_values])()  # the last hop returns them
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -((sinks[:, None] - lse).exp() * (grads[0].float() * output).sum(-1)).sum((0, 2))
        return (
            grad_query.to(query.dtype),
            grad_keys.to(keys.dtype),
            grad_values.to(values.dtype),
            grad_sinks,
            None,
            None,
        )
