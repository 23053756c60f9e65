"""Computes log-probs on a GPU, from large blocks of logits that one fused Triton kernel each reduces.

A block covers all the tokens and a slice of the vocabulary. Each row of the weight's gradient is therefore written
once, by one matmul, whereas chunks of tokens would each add to the whole gradient. Top-k and top-p need a token's whole
row of logits, so they use the plain head.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.kernels.proof import TOLERANCE, proves_itself
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.parallel.collectives import copy_to_tensor_parallel_region
from nemo_rl.training.heads import logprobs as heads
from nemo_rl.training.heads.logprobs import Call, Vocabulary

BLOCK_BYTES = 1 << 30
# Blocks are a multiple of this wide, so that the matrix products and the kernels see aligned rows at any length.
_ALIGNMENT = 128


def _kernels() -> Any:
    from nemo_rl.kernels.cuda import logprobs  # a torch that was built for CPUs comes without Triton

    return logprobs


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary, head: TokenLogprobs
) -> dict[str, Tensor]:
    """The fused version of the plain head's function of this name. It needs a token, and no top-k or top-p."""
    if group := vocabulary.group:
        hidden, targets = copy_to_tensor_parallel_region(hidden, group), targets - group.rank() * vocabulary.shard_size
    rows: Any = _FusedLogprobs.apply(hidden, weight, bias, (targets, vocabulary, head))
    indices = {"logprobs": 0, "unfiltered_logprobs": 0} | ({"entropy": 1} if head.entropy else {})
    return {name: rows[index].clone() for name, index in indices.items()}


def _blocks(hidden: Tensor, weight: Tensor, vocabulary: Vocabulary) -> list[slice]:
    """Split the weight's rows into blocks. `chunk_tokens` limits a block to the logits of that many tokens."""
    logits = (vocabulary.chunk_tokens or 0) * len(weight) or BLOCK_BYTES // hidden.itemsize
    width = max(1, logits // len(hidden) // _ALIGNMENT) * _ALIGNMENT
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _merged(parts: Tensor) -> Tensor:
    """Merge [tokens, parts, 3] log-sum-exps, entropies and target logits into the [tokens, 3] of all the parts."""
    lse, entropy, picked = parts.unbind(2)
    shares = lse.log_softmax(1)
    return torch.stack([lse.logsumexp(1), (shares.exp() * (entropy - shares)).sum(1), picked.sum(1)], 1)


def _raw(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    return linear(hidden, weight[block].to(hidden.dtype), None if bias is None else bias[block])


class _FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        """Return [2, tokens]: the targets' log-probs and the entropy."""
        targets, vocabulary, head = call
        softcap = float(vocabulary.softcap) if vocabulary.softcap else None
        ctx.transform = float(vocabulary.factor), softcap, float(head.temperature)
        ctx.blocks, parts, raw = _blocks(hidden, weight, vocabulary), [], None
        for block in reversed(ctx.blocks):
            del raw
            raw = _raw(hidden, weight, bias, block)
            parts.append(_kernels().statistics(raw, targets - block.start, *ctx.transform))
        own = _merged(torch.stack(parts, 1))
        lse, entropy, picked = _merged(vocabulary.gather(own[:, None])).unbind(1)
        ctx.save_for_backward(hidden, weight, bias, targets, lse, entropy)
        ctx.first_block = [raw]  # the backward pass starts with it, and computes the others again
        return torch.stack([picked - lse, entropy])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse, entropy = ctx.saved_tensors
        rows = torch.stack([lse, entropy, *grads[0]], 1)
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for block in ctx.blocks:
            raw = ctx.first_block.pop() if ctx.first_block else _raw(hidden, weight, bias, block)
            grad = _kernels().gradient_(raw, targets - block.start, rows, *ctx.transform)
            of_hidden += grad @ weight[block].to(grad.dtype)
            if of_weight is not None:
                torch.mm(grad.T, hidden, out=of_weight[block])
            if of_bias is not None:
                of_bias[block] = grad.sum(0)
            del raw, grad
        return of_hidden, of_weight, of_bias, None


def passes_trial(vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device) -> bool:
    """Compare the fused head with the plain one on random weights, with the model's logit scale and soft cap."""
    # Two blocks: one that takes a kernel several steps, and one of an odd width.
    tokens, width, small = 48, 64, replace(vocabulary, size=9001, chunk_tokens=32, group=None)

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        draw = torch.Generator().manual_seed(0)
        hidden, weight = (torch.randn(rows, width, generator=draw) / 2 for rows in (tokens, small.size))
        inputs = [x.to(device, dtype).requires_grad_() for x in (hidden / small.factor, weight)]
        targets, slopes = torch.randint(small.size, (tokens,), generator=draw), torch.randn(3, tokens, generator=draw)
        both = []
        for function in (token_logprobs, heads.token_logprobs):
            with torch.enable_grad():
                outputs = function(*inputs, None, targets.to(device), small, TokenLogprobs(0.8, entropy=True))  # pyright: ignore[reportCallIssue]
                rows = torch.stack(list(outputs.values()))
            both.append([*rows, *torch.autograd.grad(rows, inputs, slopes.to(device))])
        return zip(*both, strict=True)

    return proves_itself("the trainer's fused head", "use_fused_linear_logprobs=false", results, TOLERANCE[dtype])
