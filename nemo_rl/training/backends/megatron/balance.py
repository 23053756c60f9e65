# pyright: reportMissingImports=false
"""The routers' balancing loss (Fedus et al., 2022, equation 4), for each sample and each layer.

Megatron's own counts the tokens of a micro-batch, so it changes with the packing and the layout.
"""

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl.training.forward import Pass


class Balance:
    """One micro-batch's losses, times `scale`. This rank routes the row's `offsets`, and `group` all of the row."""

    def __init__(self, work: Pass, offsets: Tensor, group: dist.ProcessGroup, scale: float) -> None:
        batch, row = work.batch, work.attender.row
        samples = torch.repeat_interleave(batch.lengths, output_size=len(batch.mask))
        means = torch.zeros(len(batch), len(row.token_ids), device=offsets.device)
        means[samples, row.offsets] = ((batch.trained > 0) / batch.lengths)[samples]
        self._means = means[:, offsets]  # [samples, tokens]; a shared token counts in each sample that has it
        self._group, self._scale = group, scale
        self.losses: dict[TopKRouter, Tensor] = {}  # this rank's part, unscaled; a recomputed layer counts once

    def attach(self, router: TopKRouter, hidden: Tensor) -> Tensor:
        """`hidden` as it is, but a backward pass through it takes the loss along, on any pipeline stage."""
        probs = router.gating(hidden)[:, 0].softmax(-1, dtype=torch.float32)
        loads = self._means @ torch.zeros_like(probs).scatter_(1, probs.topk(router.topk).indices, 1 / router.topk)
        dist.all_reduce(loads, group=self._group)
        loss = probs.shape[1] * (loads * (self._means @ probs)).sum()
        self.losses[router] = loss.detach()
        return MoEAuxLossAutoScaler.apply(hidden, loss * self._scale)
