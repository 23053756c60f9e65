"""Runs a head that reads the whole next-token distribution (a `DistributionHead`), such as distillation's.

It works in chunks of tokens and on this TP rank's shard of the vocabulary. The full [tokens, vocabulary] logits are
never held in memory, and the backward pass recomputes each chunk.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.batch import to_device
from nemo_rl.objectives.interface import DistributionHead
from nemo_rl.parallel.collectives import copy_to_tensor_parallel_region, reduce_from_parallel_region
from nemo_rl.training.heads.logprobs import HeadGradients, Vocabulary, logits_of

# Stands for a probability of zero, which has no logarithm.
_LEAST = 1e-30

type _Call = tuple[Vocabulary, Callable[[Tensor, slice], dict[str, Tensor]], dict[str, Tensor]]


class _ShardedPrediction:
    """Implements `Prediction` on this rank's [n, columns] logits. Only [n, k] numbers cross between ranks."""

    def __init__(self, logits: Tensor, vocabulary: Vocabulary) -> None:
        self._logits, self._vocabulary, self._group = logits, vocabulary, vocabulary.group
        self._first = self._group.rank() * vocabulary.shard_size if self._group else 0
        self._by_temperature: dict[float, Tensor] = {}

    def _logprobs(self, temperature: float) -> Tensor:
        if temperature not in self._by_temperature:
            logits = self._logits if temperature == 1 else self._logits / temperature
            if self._group:
                total = self._vocabulary.gather(logits.logsumexp(1, keepdim=True)).logsumexp(1, keepdim=True)
                self._by_temperature[temperature] = logits - copy_to_tensor_parallel_region(total, self._group)
            else:
                self._by_temperature[temperature] = logits.log_softmax(1)
        return self._by_temperature[temperature]

    def _sum(self, parts: Tensor) -> Tensor:
        return reduce_from_parallel_region(parts, self._group) if self._group else parts

    def likeliest(self, k: int, below: int) -> Tensor:
        own = self._logits[:, : max(0, below - self._first)]
        values, columns = pad(own, (0, k - own.shape[1]), value=-torch.inf).topk(k) if own.shape[1] < k else own.topk(k)
        values, ids = self._vocabulary.gather(values), self._vocabulary.gather(columns + self._first)
        return ids.gather(1, values.topk(k).indices)

    def logprobs(self, ids: Tensor, temperature: float) -> Tensor:
        columns = ids - self._first
        inside = columns.clamp(0, self._logits.shape[1] - 1)
        return self._sum(self._logprobs(temperature).gather(1, inside).where(columns == inside, 0))

    def class_logprobs(self, classes: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        rows, width = self._logits.shape
        own = classes[self._first : self._first + width]
        # Class 0 is always the first slot. Every class that this shard lacks is looked up there.
        found = pad(own, (1, width - len(own))).unique(return_inverse=True)
        present, slots = (to_device(part, wanted.device) for part in found)
        probabilities = self._logprobs(temperature).exp()
        mass = probabilities.new_zeros(rows, len(present)).scatter_add(1, slots[1:].expand(rows, -1), probabilities)
        at = torch.searchsorted(present, wanted).clamp(max=len(present) - 1)
        at = at.where(present[at] == wanted, 0)
        # Summed rather than taken from 1, which would leave only rounding where the top-k has nearly everything.
        rest = mass[:, :1] + mass.scatter(1, pad(at, (1, 0)), 0).sum(1, keepdim=True)
        return self._sum(torch.cat([mass.gather(1, at).where(at > 0, 0), rest], 1)).clamp(min=_LEAST).log()

    def entropy(self, temperature: float) -> Tensor:
        logprobs = self._logprobs(temperature)
        return -self._sum((logprobs.exp() * logprobs).sum(1))


def read(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary, head: DistributionHead
) -> dict[str, Tensor]:
    """Compute the head's outputs from [tokens, hidden] states and the [tokens] ids that they predict."""

    def of_logits(logits: Tensor, at: slice) -> dict[str, Tensor]:
        return head.read(_ShardedPrediction(logits, vocabulary), targets[at], at)

    with torch.no_grad():
        chunks = list(vocabulary.chunks(len(hidden))) or [slice(0)]  # with no tokens, the outputs still have names
        parts = [of_logits(logits_of(hidden[at], weight, bias, vocabulary, 1.0), at) for at in chunks]
    outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if not torch.is_grad_enabled():
        return outputs
    if vocabulary.group:
        hidden = copy_to_tensor_parallel_region(hidden, vocabulary.group)
    rows: Any = _Recomputed.apply(hidden, weight, bias, (vocabulary, of_logits, outputs))
    return {name: rows[index].clone() for index, name in enumerate(outputs)}


class _Recomputed(torch.autograd.Function):
    """Attaches a gradient to outputs that were computed without a graph, by recomputing them chunk by chunk."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.vocabulary, ctx.of_logits, outputs = call
        return torch.stack(list(outputs.values()))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), vocabulary = ctx.saved_tensors, ctx.vocabulary
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad)
        for at in vocabulary.chunks(len(hidden)):
            logits = logits_of(hidden[at], weight, bias, vocabulary, 1.0).requires_grad_()
            with torch.enable_grad():
                outputs = torch.stack(list(ctx.of_logits(logits, at).values()))
            (grad,) = torch.autograd.grad(outputs, logits, grads[0][:, at] * vocabulary.factor)
            if vocabulary.softcap:
                grad = grad * (1 - (logits / vocabulary.softcap).square_())
            gradients.add(at, grad)
        return *gradients.returned, None
