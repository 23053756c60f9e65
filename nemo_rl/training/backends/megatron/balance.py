# pyright: reportMissingImports=false
"""The routers' load-balancing loss (Fedus et al., 2022, equation 4), computed for each sample and each layer.

Megatron's own version pools the tokens of a micro-batch, so its value depends on the packing and the layout.
"""

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl.training.forward import DeviceMicroBatch


class LoadBalancingLoss:
    """Computes one micro-batch's load-balancing losses, whose gradients are multiplied by `scale`.

    This rank routes the tokens at `offsets` of the packed sequence, and the ranks of `group` together route them all.
    """

    def __init__(self, work: DeviceMicroBatch, offsets: Tensor, group: dist.ProcessGroup, scale: float) -> None:
        batch, packed = work.batch, work.attender.packed
        samples = torch.repeat_interleave(batch.lengths, output_size=len(batch.mask))
        means = torch.zeros(len(batch), len(packed.token_ids), device=offsets.device)
        means[samples, packed.offsets] = ((batch.trained > 0) / batch.lengths)[samples]
        self._means = means[:, offsets]  # [samples, tokens]; a shared token counts in each sample that has it
        self._group, self._scale = group, scale
        self.losses: dict[TopKRouter, Tensor] = {}  # this rank's part, unscaled; a recomputed layer counts once

    def attach(self, router: TopKRouter, hidden: Tensor) -> Tensor:
        """Return `hidden` unchanged, but so that its backward pass also backpropagates this router's loss.

        That works on every pipeline stage, although only the last one has the main loss.
        """
        logits = router.gating(hidden)[:, 0].float()
        if router.score_function == "sigmoid":  # DeepSeek-V3 normalises the scores, and leaves the bias out
            logits = torch.nn.functional.logsigmoid(logits)
        probs = logits.softmax(-1)
        loads = self._means @ torch.zeros_like(probs).scatter_(1, probs.topk(router.topk).indices, 1 / router.topk)
        dist.all_reduce(loads, group=self._group)
        loss = probs.shape[1] * (loads * (self._means @ probs)).sum()
        self.losses[router] = loss.detach()
        return MoEAuxLossAutoScaler.apply(hidden, loss * self._scale)
