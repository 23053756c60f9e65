"""From logits to the next tokens: bad words, top-k and top-p, the draw, and stop tokens, all on the device."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_rl.generation.engines.builtin.sample import Rules, Sample
from nemo_rl.kernels.filtering import cutoff
from nemo_rl.kernels.sampling import as_int64

type Draw = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_ANY = -1
"""In a bad word's prefix it matches every token, and among a sample's recent tokens it stands for none."""


class Sampler:
    """Draws for up to `rows` samples, each of which follows one of `rules`. Its tensors stay where they are."""

    def __init__(self, rules: Sequence[Rules], rows: int, draw: Draw, device: torch.device) -> None:
        def integers(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self._rules, self._draw = rules, draw
        self._stops = [integers(own.stop_token_ids) for own in rules]
        longest = max((len(word) for own in rules for word in own.banned), default=0)
        self._banned = [integers([[_ANY] * (longest - len(word)) + [*word] for word in own.banned]) for own in rules]
        self._state = torch.zeros(4, rows, dtype=torch.long, device=device)
        self._temperatures = torch.ones(rows, device=device)
        self._recent = torch.zeros(rows, max(0, longest - 1), dtype=torch.long, device=device)

    def seat(self, samples: Sequence[Sample]) -> None:
        """Give the first rows to these samples."""
        count, width = len(samples), self._recent.shape[1]
        state = [(as_int64(s.job.seed), s.length, s.length + s.remaining, self._rules.index(s.rules)) for s in samples]
        self._state[:, :count] = torch.tensor(state).T
        self._temperatures[:count] = torch.tensor([sample.job.sampling.temperature for sample in samples])
        if width:  # a word does not begin in the prompt
            tails = (sample.tokens[max(sample.start, len(sample.tokens) - width) :] for sample in samples)
            self._recent[:count] = torch.tensor([[_ANY] * (width - len(tail)) + tail for tail in tails])

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For [rows, vocabulary] logits, each row's token, its log-prob, and whether it ends the sample."""
        rows = len(logits)
        (seeds, drawn, most, follows), temperatures = self._state[:, :rows], self._temperatures[:rows]
        recent = self._recent[:rows]
        for number, (rules, banned) in enumerate(zip(self._rules, self._banned, strict=True)):
            if rules.banned:
                begun = ((recent[:, None] == banned[:, :-1]) | (banned[:, :-1] == _ANY)).all(-1)
                ceilings = torch.where(begun & (follows == number)[:, None], -math.inf, math.inf).to(logits.dtype)
                logits = logits.scatter_reduce(1, banned[:, -1].expand(rows, -1), ceilings, "amin")
            if rules.top_k or rules.top_p < 1:
                tempered = logits.float() / temperatures.masked_fill(temperatures == 0, 1)[:, None]
                floor = cutoff(tempered, rules.top_k, rules.top_p).where((follows == number)[:, None], -math.inf)
                logits = logits.masked_fill(tempered < floor, -math.inf)
        tokens, logprobs = self._draw(logits, temperatures, seeds, drawn)

        drawn += 1
        if recent.shape[1]:
            recent.copy_(torch.cat([recent[:, 1:], tokens[:, None]], 1))
        ends = (drawn >= most) | ~logprobs.isfinite()
        for number, stops in enumerate(self._stops):
            if len(stops):
                ends |= (tokens[:, None] == stops).any(1) & (follows == number)
        return tokens, logprobs, ends

    def extend(self, samples: Sequence[Sample], logits: Tensor) -> None:
        """Add one token to each sample, from its row of the logits."""
        self.seat(samples)
        tokens, logprobs, _ = self(logits)
        for sample, token, logprob in zip(samples, tokens.tolist(), logprobs.tolist(), strict=True):
            sample.extend([token], [logprob])


def rules_of(samples: Sequence[Sample]) -> tuple[Rules, ...]:
    """The different rules that the samples follow, in an order that does not depend on the samples'."""
    return tuple(sorted({sample.rules for sample in samples}, key=id))
