"""`Samples`, which a user's loop selects from and trains on, and `TokenValues`, a handle to values of their tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.environments.interface import Episode, MessageLog
from nemo_rl.errors import UserError
from nemo_rl.objectives.advantages import time_steps
from nemo_rl.rollouts.rollout import Rollout

_serials = itertools.count()


@dataclass(eq=False)
class Draw:
    """What one call of `Loop.sample` drew.

    Attributes:
        updates: the number of updates that the weights had had.
        unscored: the indices of the samples that have not been scored yet.
    """

    rollout: Rollout
    updates: int
    unscored: set[int]
    serial: int = field(default_factory=lambda: next(_serials))


type Member = tuple[Draw, int]
"""One sample, as its draw and its index there."""


class Samples:
    """Sampled episodes, in order. Index it with a mask, indices or a slice to select some, and join two with `+`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = list(members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {len(self.groups.unique())} prompts>"

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(self._members + other._members)

    def __iter__(self) -> Iterator["Samples"]:
        return (Samples([member]) for member in self._members)

    def __getitem__(self, which: Any) -> "Samples":
        if isinstance(which, slice):
            return Samples(self._members[which])
        if not (which := torch.as_tensor(which, device="cpu").flatten()).numel():
            return Samples([])
        return Samples([self._members[index] for index in torch.arange(len(self))[which].tolist()])

    @property
    def completions(self) -> list[str]:
        """The text of each sample's last reply."""
        return [episode.reply for episode in self._episodes]

    @property
    def messages(self) -> list[MessageLog]:
        """Each sample's whole conversation."""
        return [episode.messages for episode in self._episodes]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The row of the data that each sample answers."""
        return [episode.columns for episode in self._episodes]

    @property
    def finish_reasons(self) -> list[str]:
        """`length` for each sample that was cut off, and `stop` for the others."""
        return [episode.finish_reason for episode in self._episodes]

    @property
    def lengths(self) -> Tensor:
        """The [samples] numbers of sampled tokens."""
        return torch.tensor([len(episode.completion_ids) for episode in self._episodes], dtype=torch.long)

    @property
    def groups(self) -> Tensor:
        """[samples] numbers from 0, which are equal for the samples that one call drew for one prompt."""
        keys = [(draw.serial, int(draw.rollout.batch.samples["group"][index])) for draw, index in self._members]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return torch.tensor([numbers[key] for key in keys], dtype=torch.long)

    @property
    def _episodes(self) -> list[Episode]:
        return [draw.rollout.episodes[index] for draw, index in self._members]


class TokenValues:
    """A handle to one value for each sampled token of some samples. The values need not be in this process.

    `Loop.train` takes it as a field, for the same samples or any selection of them.
    """

    def __init__(self, samples: Samples, batch: Batch, values: Tensor) -> None:
        self._members = members_of(samples)
        self._rows = dict(zip(self._members, values.split(batch.lengths.tolist()), strict=True))
        self._sampled = values[time_steps(batch)].split(batch.trained.tolist()) if len(batch) else ()

    def sum(self) -> Tensor:
        """Return the [samples] sums over each sample's tokens."""
        return torch.tensor([float(values.sum()) for values in self.fetch()])

    def fetch(self) -> list[Tensor]:
        """Bring the values here, as a tensor for each sample with an entry for each token, in the order of drawing."""
        return [values.clone() for values in self._sampled]


def members_of(samples: Any) -> list[Member]:
    if not isinstance(samples, Samples):
        raise UserError(f"this takes what `sample` returned, or a selection of it, and not a {type(samples).__name__}")
    return samples._members


def batch_of(samples: Samples, **fields: Any) -> Batch:
    """Build the batch of some samples. Each field is a `TokenValues`, or has one number for each sample."""
    members, parts = members_of(samples), []
    for draw, run in itertools.groupby(members, lambda member: member[0]):
        part = draw.rollout.batch.select([index for _, index in run])
        parts.append(replace(part, samples={name: part.samples[name] for name in ("group", "unit")}))
    if not parts:
        nothing = torch.zeros(0, dtype=torch.long)
        return Batch(nothing, {"token_ids": nothing, "token_loss_mask": nothing.bool()})
    batch = Batch.concatenate(parts)
    batch.samples |= {"group": samples.groups, "unit": torch.arange(len(batch))}  # a sample may be there twice
    for name, values in fields.items():
        if name in ("logprobs", *batch.tokens, *batch.samples):
            raise UserError(f"`{name}` is a field that the batch has itself; choose another name")
        if isinstance(values, TokenValues):
            if not values._rows.keys() >= set(members):
                raise UserError(f"`{name}` was computed for other samples; compute it for those that are trained on")
            batch.tokens[name] = torch.cat([values._rows[member] for member in members])
        else:
            batch.samples[name] = _per_sample(name, values, len(batch))
    return batch


def _per_sample(name: str, values: Any, count: int) -> Tensor:
    wanted = f"give one number for each of the {count} samples, or what `logprobs` returned"
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"`{name}` is not numbers; {wanted}") from None
    if tensor.shape != (count,):
        raise UserError(f"`{name}` has the shape {list(tensor.shape)}; {wanted}")
    if not tensor.isfinite().all():
        raise UserError(f"`{name}` is not finite; a reward that failed is NaN, so leave such samples out")
    return tensor
