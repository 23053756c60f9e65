"""Attention over a packed sequence, with its shared prefixes, in one call of torch's flex attention."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.attention.flex_attention import flex_attention

from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.attention.tree_mask import BLOCK, TreeMask
from nemo_rl.kernels.compiling import of_any_length, run_compiled
from nemo_rl.parallel.collectives import gather_from_sequence_parallel_region
from nemo_rl.training.compiled.layers import run_compiled_layer
from nemo_rl.training.packed_sequence import PackedAttender, ulysses

SHORTEST = 2 * BLOCK
"""The fewest tokens on a rank. With one block the mask's tables would have a size of 1, which gets its own graph."""
SMALLEST_HEAD = 16
"""Triton multiplies no narrower matrices."""


class FlexAttender(PackedAttender):
    """Attends with flex attention. Each rank must have a multiple of `BLOCK` tokens, and at least `SHORTEST`."""

    compiled: Mapping[nn.Module, AttentionSpec] = {}
    """The layers that run under `torch.compile`, each with its attention. The others compile only their attention."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._masks: dict[int | None, TreeMask] = {}

    def for_layer(self, spec: AttentionSpec) -> "LayerAttender":
        """Return the attender that one layer's compiled code takes. Layers with the same window share a mask."""
        if spec.window not in self._masks:
            positions, device = self.host_packed.positions, self.local_token_indices.device
            full = torch.arange(len(positions))
            queries, keys = (full, full) if self._ulysses else (self.host_token_indices, torch.cat(list(self._shards)))
            self._masks[spec.window] = TreeMask(self._spans, positions, queries, keys, spec.window, device)
        orders = [of_any_length(order, 0) for order in (self._gathered_indices, self._packed_order) if self._ulysses]
        return LayerAttender(spec, self._masks[spec.window], self._group, orders)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        by_token = (of_any_length(x.transpose(1, 2), 1) for x in (query, key, value))  # as they lie in memory
        return run_compiled(_attend_by_token, self.for_layer(spec), *by_token)

    def run_layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a decoder layer as a compiled graph if it is among `compiled`, and with `eager` otherwise."""
        if layer not in self.compiled:
            return eager(*args, **kwargs)
        return run_compiled_layer(layer, args, kwargs | {"attender": self.for_layer(self.compiled[layer])})


class LayerAttender:
    """One layer's attention inside compiled code. It omits the layer's identity, so similar layers share a graph."""

    def __init__(self, spec: AttentionSpec, mask: TreeMask, group: ProcessGroup | None, orders: list[Tensor]) -> None:
        self.known_spec, self._mask, self._group, self._orders = spec, mask, group, orders

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if self._group is not None and self._orders:
            return ulysses(self._flex, (query, key, value), self._group, *self._orders)
        if self._group is not None:  # the ring, as one all-gather of the keys and values (Grattafiori et al., 2024)
            key, value = (
                gather_from_sequence_parallel_region(x.transpose(1, 2), self._group, 1).transpose(1, 2)
                for x in (key, value)
            )
        return self._flex(query, key, value).transpose(1, 2)

    def _flex(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap = self.known_spec.softcap
        output: Any = flex_attention(  # pyright: ignore[reportCallIssue]
            query,
            key,
            value,
            score_mod=(lambda score, batch, head, q, k: cap * (score / cap).tanh()) if cap else None,
            block_mask=self._mask.block_mask(query.shape[2], key.shape[2]),
            scale=self.known_spec.scale,
            enable_gqa=True,
            # Inductor cannot tell that `BLOCK` divides every length, and would check each index against it.
            kernel_options={"IS_DIVISIBLE": True},  # pyright: ignore[reportArgumentType]
        )
        return output


def _attend_by_token(attender: LayerAttender, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attender.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attender.known_spec)
