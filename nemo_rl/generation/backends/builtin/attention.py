"""The two attenders, each made for one forward pass: one fills the prompts' rows, one decodes a token."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl.generation.backends.builtin.cache import Pool
from nemo_rl.generation.backends.builtin.samples import Group, Sample
from nemo_rl.models.attention import compiled, kernels
from nemo_rl.models.attention.blocks import Reach, Shard
from nemo_rl.models.attention.ring import Ring
from nemo_rl.models.hook import AttentionSpec

# Finite, so that a sample whose window has left its prompt gives it a weight of zero rather than NaN.
_HIDDEN = -1e30


class Prefill:
    """Attends within each of the prompts that lie end to end in one row, and stores them in the pool's last rows."""

    def __init__(self, prompts: Pool[Group], lengths: Sequence[int], ahead: Sequence[Reach] = ()) -> None:
        prompts.reach(max(lengths))
        self._spans = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))
        reaches, row = [*(Reach(span, span) for span in self._spans), *ahead], range(sum(lengths))
        self._ring = Ring(reaches, [Shard(row, row)], None, prompts.tensors[0].device)
        self._layers = iter(prompts.layers)
        self._first_row = len(prompts.owners) - len(lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        keys, values = next(self._layers)
        for row, span in enumerate(self._spans, self._first_row):
            keys[row, :, : len(span)] = key[0, :, span.start : span.stop]
            values[row, :, : len(span)] = value[0, :, span.start : span.stop]
        return self._ring.attend(query.to(value.dtype), key.to(value.dtype), value, spec).transpose(1, 2)


class Decode:
    """Attends each sample's newest token to its prompt and its own completion, and stores the token.

    A group's queries meet their prompt in one product, so its keys and values are read once and not once a sample.
    """

    def __init__(self, prompts: Pool[Group], samples: Pool[Sample], device: torch.device) -> None:
        row_of = {group: row for row, group in enumerate(prompts.owners)}
        members: list[list[int]] = [[] for _ in row_of]
        table = []
        for row, sample in enumerate(samples.owners):
            prompt_row = row_of[sample.group]
            table.append((prompt_row, len(members[prompt_row]), len(sample.group.prompt), len(sample.token_ids) - 1))
            members[prompt_row].append(row)
        self._prompt_width = max(length for _, _, length, _ in table)
        self._own_width = max(column for *_, column in table) + 1
        samples.reach(self._own_width)

        self._table, self._groups = table, members
        self._blocks: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._by_group = torch.tensor([row for rows in members for row in rows], device=device)
        self._by_row = self._by_group.argsort()
        self._layers = zip(prompts.layers, samples.layers, strict=True)
        self._rows = torch.arange(len(table), device=device)
        self._prompt_rows, self._places, lengths, self._columns = torch.tensor(table, device=device).unbind(1)
        # Smaller groups are filled up with row 0, whose extra results are never read.
        largest = max(map(len, members))
        self._members = torch.tensor([rows + [0] * (largest - len(rows)) for rows in members], device=device)

        # How far back each key lies: in the prompt's columns, and in the completion's. Negative where there is no key.
        in_prompt = lengths[:, None] - torch.arange(self._prompt_width, device=device)
        in_own = self._columns[:, None] - torch.arange(self._own_width, device=device)
        in_prompt = torch.where(in_prompt > 0, in_prompt + self._columns[:, None], -1)
        self._distances = in_prompt[self._members], in_own[:, None]
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        prompt, own = next(self._layers)
        count, heads, _, size = query.shape
        prompt_keys, prompt_values = (tensor[: len(self._members), :, : self._prompt_width] for tensor in prompt)
        keys, values = (tensor[:count, :, : self._own_width] for tensor in own)
        keys[self._rows, :, self._columns] = key[:, :, 0].to(keys.dtype)
        values[self._rows, :, self._columns] = value[:, :, 0]

        if kernels.choose(query, values, spec) == "compiled":
            query = query.index_select(0, self._by_group).transpose(0, 2)
            output, lse = query.new_zeros(count, heads, 1, size), query.new_full((1, heads, count), -torch.inf)
            for cache, blocks in zip((prompt, own), self._blocks_for(spec.window), strict=True):
                compiled.forward(query, *cache, output.transpose(0, 2), lse, blocks, spec.scale)
            return output.index_select(0, self._by_row).transpose(1, 2)

        query = query.to(keys.dtype).reshape(count, keys.shape[1], -1, size)  # a KV head's queries become its rows
        masks = self._masks_for(spec.window, query.shape[2])
        grouped = _attend(
            query[self._members].transpose(1, 2).flatten(2, 3), prompt_keys, prompt_values, masks[0], spec
        )
        on_prompt, prompt_lse = (
            x.unflatten(2, (-1, query.shape[2]))[self._prompt_rows, :, self._places] for x in grouped
        )
        on_own, own_lse = _attend(query, keys, values, masks[1], spec)
        output = on_own.lerp(on_prompt, (prompt_lse - own_lse).sigmoid()[..., None])
        return output.to(values.dtype).reshape(count, 1, heads, -1)

    def _blocks_for(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Those on prompts and on completions, for queries in the order of their groups."""
        if window not in self._blocks:
            on_prompts, on_own = [], []
            for at, row in enumerate(row for rows in self._groups for row in rows):
                prompt_row, _, length, column = self._table[row]
                first = max(0, length + column + 1 - window) if window else 0
                keys = prompt_row, first, length, False
                start = on_prompts.pop()[0] if on_prompts and on_prompts[-1][2:] == keys else at
                on_prompts.append((start, at + 1, *keys))
                on_own.append((at, at + 1, row, max(0, first - length), column + 1, False))
            self._blocks[window] = compiled.table(on_prompts), compiled.table(on_own)
        return self._blocks[window]

    def _masks_for(self, window: int | None, rows: int) -> list[Tensor]:
        """What is added to the scores on prompts and on completions, if each sample has `rows` rows of them."""
        if (window, rows) not in self._masks:
            seen = ((back >= 0) & (back < window) if window else back >= 0 for back in self._distances)
            self._masks[window, rows] = [
                torch.where(own, 0.0, _HIDDEN).repeat_interleave(rows, 1)[:, None] for own in seen
            ]
        return self._masks[window, rows]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, in fp32, and the log-sum-exp by which it is merged with that over the rest."""
    scores = _product(query, key.mT).mul_(spec.scale)
    if spec.softcap:
        scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
    return _product(scores.add_(mask).softmax(-1).to(value.dtype), value), scores.logsumexp(-1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A 4-D matrix product with an fp32 result, as fused kernels keep: a bf16 score has too few digits for `exp`."""
    a, b = left.flatten(0, 1), right.flatten(0, 1)
    mixed = a.is_cuda and a.dtype != torch.float32  # `out_dtype` exists on CUDA alone
    result = torch.bmm(a, b, out_dtype=torch.float32) if mixed else torch.bmm(a.float(), b.float())
    return result.unflatten(0, left.shape[:2])
