"""The two attenders, each made for one forward pass: one fills the prompts' rows, one decodes a token."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nemo_rl.generation.backends.builtin.cache import Pool
from nemo_rl.generation.backends.builtin.samples import Group, Sample
from nemo_rl.models.attention.blocks import Reach, Shard
from nemo_rl.models.attention.ring import Ring
from nemo_rl.models.hook import AttentionSpec

_QUERY_BLOCK = 512


class Prefill:
    """Attends within each of the prompts that lie end to end in one row, and stores them in the pool's last rows."""

    def __init__(self, prompts: Pool[Group], lengths: Sequence[int], ahead: Sequence[Reach] = ()) -> None:
        prompts.reach(max(lengths))
        self._both_ways = None
        if ahead:  # images whose tokens see later ones, which the trainer's attention knows how to do
            own = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)]))
            reaches, row = [*(Reach(span, span) for span in own), *ahead], range(sum(lengths))
            self._both_ways = Ring(reaches, [Shard(row, row)], None, prompts.tensors[0].device)
        self._layers = iter(prompts.layers)
        self._first_row = len(prompts.owners) - len(lengths)
        self._lengths = list(lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        keys, values = next(self._layers)
        pieces = (tensor.to(values.dtype).split(self._lengths, dim=2) for tensor in (query, key, value))
        outputs = []
        for row, (q, k, v) in enumerate(zip(*pieces, strict=True), self._first_row):
            keys[row, :, : k.shape[2]] = k[0]
            values[row, :, : v.shape[2]] = v[0]
            if not self._both_ways:
                outputs.append(_causal(q, k, v, spec).transpose(1, 2))
        if self._both_ways:
            return self._both_ways.attend(query.to(values.dtype), key.to(values.dtype), value, spec).transpose(1, 2)
        return torch.cat(outputs, dim=1)


def _causal(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """One prompt's [1, heads, tokens, size] attention."""
    _, heads, length, _ = query.shape
    window = spec.window or length
    if not spec.softcap and window >= length:
        # Repeated, since CUDA's only fused fp32 kernel takes no grouped heads.
        key, value = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (key, value))
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=spec.scale)
    positions = torch.arange(length, device=query.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):  # in blocks, so that scores never take length² memory
        now, seen = slice(start, start + _QUERY_BLOCK), slice(max(start - window + 1, 0), start + _QUERY_BLOCK)
        distance = positions[now, None] - positions[seen]
        queries = query[:, :, now].reshape(1, key.shape[1], -1, query.shape[-1])
        scores = _product(queries, key[:, :, seen].mT).view(heads, *distance.shape)
        weights = _softmax(scores, (distance < 0) | (distance >= window), spec).to(value.dtype)
        output = _product(weights.view(*queries.shape[:3], -1), value[:, :, seen])
        outputs.append(output.view(1, heads, len(distance), -1).to(value.dtype))
    return torch.cat(outputs, dim=2)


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

        self._layers = zip(prompts.layers, samples.layers, strict=True)
        self._rows = torch.arange(len(table), device=device)
        self._prompt_rows, self._places, lengths, self._columns = torch.tensor(table, device=device).unbind(1)
        # Smaller groups are filled up with row 0, whose extra results are never read.
        largest = max(map(len, members))
        self._members = torch.tensor([rows + [0] * (largest - len(rows)) for rows in members], device=device)

        # How far back each key lies: the prompt's columns, then the completion's. Negative where there is no key.
        in_prompt = lengths[:, None] - torch.arange(self._prompt_width, device=device)
        in_own = self._columns[:, None] - torch.arange(self._own_width, device=device)
        in_prompt = torch.where(in_prompt > 0, in_prompt + self._columns[:, None], -1)
        self._distance = torch.cat([in_prompt, in_own], dim=1)[:, None, None]
        self._hidden: dict[int | None, Tensor] = {None: self._distance < 0}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        prompt, own = next(self._layers)
        count, heads, _, size = query.shape
        prompt_keys, prompt_values = (tensor[: len(self._members), :, : self._prompt_width] for tensor in prompt)
        keys, values = (tensor[:count, :, : self._own_width] for tensor in own)
        keys[self._rows, :, self._columns] = key[:, :, 0].to(keys.dtype)
        values[self._rows, :, self._columns] = value[:, :, 0]
        if spec.window and spec.window not in self._hidden:
            self._hidden[spec.window] = self._hidden[None] | (self._distance >= spec.window)

        query = query.to(keys.dtype).reshape(count, keys.shape[1], -1, size)  # a KV head's queries become its rows
        scores = torch.cat([self._by_group(query, prompt_keys.mT), _product(query, keys.mT)], dim=-1)
        weights = _softmax(scores, self._hidden[spec.window], spec).to(values.dtype)
        on_prompt, on_own = weights.split([self._prompt_width, self._own_width], dim=-1)
        output = self._by_group(on_prompt, prompt_values) + _product(on_own, values)
        return output.to(values.dtype).reshape(count, 1, heads, -1)

    def _by_group(self, left: Tensor, right: Tensor) -> Tensor:
        """Each sample's [kv_heads, rows, a] `left` times its prompt's [kv_heads, a, b] `right`."""
        grouped = left[self._members].transpose(1, 2).flatten(2, 3)
        result = _product(grouped, right).unflatten(2, (-1, left.shape[2]))
        return result[self._prompt_rows, :, self._places]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A 4-D matrix product with an fp32 result, as fused kernels keep: a bf16 score has too few digits for `exp`."""
    a, b = left.flatten(0, 1), right.flatten(0, 1)
    mixed = a.is_cuda and a.dtype != torch.float32  # `out_dtype` exists on CUDA alone
    result = torch.bmm(a, b, out_dtype=torch.float32) if mixed else torch.bmm(a.float(), b.float())
    return result.unflatten(0, left.shape[:2])


def _softmax(scores: Tensor, hidden: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention weights from raw scores, which are overwritten."""
    scores.mul_(spec.scale)
    if spec.softcap:
        scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
    return scores.masked_fill_(hidden, -math.inf).softmax(-1)
