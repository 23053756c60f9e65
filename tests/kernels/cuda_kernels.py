"""CUDA's attention operators on a CPU. torch checks each call against the operator's schema before it arrives here."""

from itertools import pairwise

import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def attend(query, key, value, keep, scale):
    scores = (query @ key.mT * scale).masked_fill(~keep, -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def gradients(grad, query, key, value, output, lse, keep, scale):
    probs = (query @ key.mT * scale - lse[..., None]).exp().where(keep, 0)
    slope = probs * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * scale
    return slope @ key, slope.mT @ query, probs.mT @ grad


def segment_mask(q_bounds, k_bounds, longest_q, longest_k, causal, window_size_left, window_size_right):
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert (longest_q, longest_k) == (q_bounds.diff().max(), k_bounds.diff().max())
    assert window_size_right in (-1, 0)
    parts = []
    for (a, b), (c, d) in zip(pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True):
        part = torch.ones(b - a, d - c, dtype=torch.bool)
        part = part.tril(d - c - b + a) if causal else part
        parts.append(part.triu(d - c - b + a - window_size_left) if window_size_left >= 0 else part)
    return torch.block_diag(*parts)


def by_head(*tensors):
    return [x.transpose(0, 1).repeat_interleave(tensors[0].shape[1] // x.shape[1], 0) for x in tensors]


def plain_mask(query, key, causal=False):
    assert query.shape[1] == key.shape[1]
    keep = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
    return keep.tril() if causal else keep


class StandIns(TorchDispatchMode):
    forward_calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        match function.overloadpacket:
            case aten._flash_attention_forward:
                self.forward_calls += 1
                scale = kwargs.pop("scale")
                output, lse = attend(*by_head(*args[:3]), segment_mask(*args[3:7], args[8], **kwargs), scale)
                return output.transpose(0, 1), lse, *[torch.empty(0)] * 3
            case aten._flash_attention_backward:
                scale = kwargs.pop("scale")
                found = gradients(*by_head(*args[:5]), args[5], segment_mask(*args[6:10], args[11], **kwargs), scale)
                pairs = zip(found, args[1:4], strict=True)
                return tuple(own.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1) for own, x in pairs)
            case aten._scaled_dot_product_efficient_attention:
                output, lse = attend(*args[:3], plain_mask(*args[:2], *args[6:]), kwargs["scale"])
                return output, pad(lse, (0, -lse.shape[2] % 32)), *[torch.empty(0)] * 2
            case aten._scaled_dot_product_efficient_attention_backward:
                assert args[6].shape[2] % 32 == 0
                lse, keep = args[6][:, :, : args[1].shape[2]], plain_mask(*args[1:3], *args[11:])
                return *gradients(*args[:4], args[5], lse, keep, kwargs["scale"]), None
        return function(*args, **kwargs)
