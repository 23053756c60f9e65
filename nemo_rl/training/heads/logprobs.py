"""Computes log-probs from hidden states, in chunks of tokens and on this TP rank's shard of the vocabulary.

The full [tokens, vocabulary] logits are never held in memory. The backward pass recomputes every chunk but the first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from nemo_rl.kernels.filtering import cutoff
from nemo_rl.kernels.frozen_linear import input_gradient
from nemo_rl.kernels.linear import linear, running_gradient
from nemo_rl.kernels.matmul import add_outer
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.parallel.collectives import copy_to_tensor_parallel_region, gather_from_parallel_region

# On a CPU, `logsumexp` takes this many rows at a time, so that its temporary stays in the cache.
_ROWS = 16

type Call = tuple[Tensor, Vocabulary, TokenLogprobs]
"""The arguments of a head's autograd function that have no gradient: the targets, the vocabulary and the head."""


def chunk_tokens(columns: float, on_gpus: bool) -> int:
    """Return how many tokens' fp32 logits are held at one time by default, if each has `columns` of them.

    A GPU needs larger chunks, or adding each chunk's share to the weight's gradient costs more than the matmuls.
    """
    return max(1, int((512 if on_gpus else 128) * 2**20 / 4 / max(columns, 1)))


@dataclass(frozen=True)
class Vocabulary:
    """Describes a model's output layer: its size, its logit scale and soft cap, and how it is chunked and sharded.

    With a TP `group`, each rank holds `ceil(size / ranks)` rows of the weight, and the last rank holds the remainder.
    """

    size: int
    factor: float = 1.0
    softcap: float | None = None
    chunk_tokens: int | None = None
    group: ProcessGroup | None = None
    on_gpus: bool = False

    @property
    def shard_size(self) -> int:
        return -(-self.size // (self.group.size() if self.group else 1))

    def chunks(self, tokens: int) -> Iterator[slice]:
        size = self.chunk_tokens or chunk_tokens(self.shard_size, self.on_gpus)
        return (slice(start, start + size) for start in range(0, tokens, size))

    def gather(self, values: Tensor) -> Tensor:
        """All-gather each TP rank's [tokens, n] values into [tokens, n × ranks]."""
        return gather_from_parallel_region(values, self.group, 1) if self.group else values


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary, head: TokenLogprobs
) -> dict[str, Tensor]:
    """Compute the head's [tokens] outputs from [tokens, hidden] states and the [tokens] ids that they predict."""
    if vocabulary.group:
        hidden = copy_to_tensor_parallel_region(hidden, vocabulary.group)
    rows: Any = _TokenLogprobs.apply(hidden, weight, bias, (targets, vocabulary, head))
    names = ["logprobs", "unfiltered_logprobs", *["entropy"] * head.entropy]
    return {name: rows[index].clone() for index, name in enumerate(names)}


def logits_of(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocabulary: Vocabulary, temperature: float
) -> Tensor:
    """Compute this shard's [tokens, columns] logits in fp32, after the scale, the soft cap and the temperature."""
    logits = linear(hidden, weight, bias).float()
    if vocabulary.factor != 1:
        logits.mul_(vocabulary.factor)
    if vocabulary.softcap:
        logits.div_(vocabulary.softcap).tanh_().mul_(vocabulary.softcap)
    return logits.div_(temperature) if temperature != 1 else logits


class HeadGradients:
    """Accumulates the gradients of a head's hidden states, weight and bias from chunks of the logits' gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool]) -> None:
        self._hidden, self._weight = hidden, weight
        self._total = running_gradient(weight) if needed[1] and weight.dtype == torch.float32 else None
        fresh = None
        if needed[1] and self._total is None:
            self._total = fresh = torch.zeros_like(weight, dtype=torch.float32)
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and needed[2] else None
        self.returned = torch.empty_like(hidden), fresh, of_bias

    def add(self, at: slice, grad: Tensor) -> None:
        of_hidden, _, of_bias = self.returned
        if of_bias is not None:
            of_bias += grad.sum(0)
        grad = grad.to(of_hidden.dtype)
        of_hidden[at] = input_gradient(grad, self._weight, of_hidden.shape[1])
        if self._total is not None:
            add_outer(self._total, grad, self._hidden[at])


def _own_columns(targets: Tensor, rows: int, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Return each target's column in this shard and whether the shard holds it, both as [tokens, 1]."""
    columns = targets[:, None] - (vocabulary.group.rank() * vocabulary.shard_size if vocabulary.group else 0)
    return columns.clamp(0, rows - 1), (columns >= 0) & (columns < rows)


def _dropped(logits: Tensor, floor: Tensor, columns: Tensor, here: Tensor) -> Tensor:
    """Mask what top-k and top-p leave out. The target stays, even if rounding or an update put it under the cutoff."""
    dropped = logits < floor
    return dropped.scatter_(1, columns, dropped.gather(1, columns) & ~here)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        """Return [3, tokens]: the filtered log-probs, the unfiltered ones, and the entropy or zeros."""
        targets, vocabulary, head = call
        filtered = head.top_k is not None or head.top_p < 1
        columns, here = _own_columns(targets, len(weight), vocabulary)
        picked, floor, lse, kept_lse, entropy = (
            hidden.new_zeros(len(hidden), 1, dtype=torch.float32) for _ in range(5)
        )

        def logsumexp(logits: Tensor) -> Tensor:
            own = [rows.logsumexp(1, keepdim=True) for rows in logits.split(_ROWS if logits.is_cpu else len(logits))]
            return vocabulary.gather(torch.cat(own)).logsumexp(1, keepdim=True)

        logits = None
        for at in reversed(list(vocabulary.chunks(len(hidden)))):
            del logits
            logits = logits_of(hidden[at], weight, bias, vocabulary, head.temperature)
            picked[at] = logits.gather(1, columns[at]).where(here[at], 0)
            lse[at] = kept_lse[at] = logsumexp(logits)
            if head.entropy:
                own = torch.special.entr((logits - lse[at]).exp_()).sum(1, keepdim=True)
                entropy[at] = vocabulary.gather(own).sum(1, keepdim=True)
            if filtered:
                candidates = pad(logits, (0, vocabulary.shard_size - len(weight)), value=-torch.inf)
                if head.top_k is not None and head.top_k < vocabulary.shard_size:
                    candidates = candidates.topk(head.top_k).values
                floor[at] = cutoff(vocabulary.gather(candidates), head.top_k, head.top_p)
                logits.masked_fill_(_dropped(logits, floor[at], columns[at], here[at]), -torch.inf)
                kept_lse[at] = logsumexp(logits)
        if vocabulary.group:
            dist.all_reduce(picked, group=vocabulary.group)
        ctx.save_for_backward(hidden, weight, bias, columns, here, floor, lse, kept_lse, entropy)
        ctx.vocabulary, ctx.head, ctx.filtered = vocabulary, head, filtered
        ctx.first_logits = [] if filtered or logits is None else [logits]  # the backward pass starts with these
        return torch.stack([picked - kept_lse, picked - lse, entropy]).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, columns, here, floor, lse, kept_lse, entropy = ctx.saved_tensors
        vocabulary, head = ctx.vocabulary, ctx.head
        of_filtered, of_unfiltered, of_entropy = grads[0].unsqueeze(-1) * (vocabulary.factor / head.temperature)
        of_both = of_filtered + of_unfiltered
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad)
        for at in vocabulary.chunks(len(hidden)):
            if ctx.first_logits:
                logits = ctx.first_logits.pop()
            else:
                logits = logits_of(hidden[at], weight, bias, vocabulary, head.temperature)
            slope = 1 - (logits * (head.temperature / vocabulary.softcap)).square_() if vocabulary.softcap else None
            # The entropy's derivative is -p (log p + entropy).
            spread = (logits - lse[at]).exp_().mul_(lse[at] - entropy[at] - logits) if head.entropy else None
            if ctx.filtered:
                kept = logits.masked_fill(_dropped(logits, floor[at], columns[at], here[at]), -torch.inf)
                grad = kept.sub_(kept_lse[at]).exp_().mul_(-of_filtered[at])
                grad.sub_(logits.sub_(lse[at]).exp_().mul_(of_unfiltered[at]))
            else:
                grad = logits.sub_(lse[at]).exp_().mul_(-of_both[at])
            grad.scatter_add_(1, columns[at], of_both[at] * here[at])
            if spread is not None:
                grad.addcmul_(spread, of_entropy[at])
            if slope is not None:
                grad.mul_(slope)
            gradients.add(at, grad)
            del logits, grad
        return *gradients.returned, None
