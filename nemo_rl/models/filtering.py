"""Top-k and top-p, defined once for the sampler and the trainer."""

import torch
from torch import Tensor


def cutoff(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """[rows, vocabulary] fp32 logits, after temperature -> [rows, 1] the smallest logit that is kept.

    Top-k comes first; top-p then keeps the fewest of the rest whose probability reaches `top_p`. Ties are all kept.
    """
    best = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]), dim=-1).values
    if top_p >= 1:
        return best[:, -1:]
    probs = best.softmax(-1)
    kept = (probs.cumsum(-1, dtype=torch.float64) - probs < top_p).sum(-1, keepdim=True)
    return best.gather(-1, kept - 1)
