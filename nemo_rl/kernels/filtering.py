"""Top-k and top-p filtering, defined once for both the sampler and the trainer."""

import torch
from torch import Tensor

# On a CPU, top-p looks at this many tokens first, since sorting the whole vocabulary would double a decoding step.
_USUALLY_ENOUGH = 1024
# Sorting takes about 40 bytes for each logit, so no more than this many are sorted at a time.
_MOST_SORTED = 2**24


def cutoff(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Return the [rows, 1] smallest logit that is kept, from [rows, vocabulary] fp32 logits after temperature.

    Top-k is applied first. Top-p then keeps the fewest remaining tokens whose probability reaches `top_p`. Ties are all
    kept.
    """
    size = logits.shape[-1]
    if not top_k and len(logits) > (rows := max(1, _MOST_SORTED // size)):
        return torch.cat([cutoff(part, top_k, top_p) for part in logits.split(rows)])
    looks = logits.is_cpu and not top_k  # elsewhere, finding out whether those were enough would make the host wait
    best = logits.topk(min(top_k or (_USUALLY_ENOUGH if looks or top_p >= 1 else size), size), dim=-1).values
    if top_p >= 1:
        return best[:, -1:] if top_k else logits.amin(-1, keepdim=True)
    lse = (best if top_k else logits).logsumexp(-1, keepdim=True)
    probs = (best - lse).exp()
    if looks and (probs.sum(-1, dtype=torch.float64) < top_p).any():
        best = logits.sort(dim=-1, descending=True).values
        probs = (best - lse).exp()
    kept = (probs.cumsum(-1, dtype=torch.float64) - probs < top_p).sum(-1, keepdim=True)
    return best.gather(-1, (kept - 1).clamp(min=0))  # a row with a NaN keeps none
