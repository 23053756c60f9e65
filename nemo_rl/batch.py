"""The batch of variable-length samples that algorithms, trainers and rollouts pass to each other, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

REWARD_PART = "reward/"
"""The prefix of the per-sample fields, and of the metrics, that hold the parts of a combined reward."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but a copy to an accelerator is asynchronous, so the host does not wait for it."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    # CUDA may wait for the stream before it copies from memory that is not pinned.
    return (tensor.contiguous().pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True)
class Image:
    """An image in a sample. It is passed around as its encoded file, and decoded on the worker that needs its pixels.

    Attributes:
        places: the indices of its placeholder tokens in the sample.
        grid: those tokens' rows and columns, for a model whose positions have several axes.
        process: turns the file into the vision tower's arguments.
    """

    file: bytes = field(repr=False)
    places: tuple[int, ...]
    grid: tuple[int, int] | None
    process: Callable[[bytes], dict[str, Tensor]] = field(compare=False, repr=False)

    def pixels(self) -> dict[str, Tensor]:
        return self.process(self.file)

    @property
    def position_lag(self) -> int:
        """The number of its tokens minus the rotary positions that it takes, which is the longer side of its grid."""
        return len(self.places) - max(self.grid) if self.grid else 0


@dataclass
class Batch:
    """Samples of different lengths, with their tokens concatenated along one axis.

    A sample is a chain of tokens or, if its episode branches, a prefix tree in depth-first order. A batch with a tree
    has two more per-token fields. `positions` is each token's depth, so that its parent is the last token before it
    whose position is one lower. `call_index` numbers a tree's model calls in the order in which they were made.

    Attributes:
        lengths: [samples] the number of tokens in each sample.
        tokens: [tokens, ...] fields, where entry i describes token i. `token_ids` and `token_loss_mask` are always
            there. A token at position 0 is predicted from nothing, so its mask is false.
        samples: [samples, ...] fields. Samples with one `group` answer one prompt. Samples with one `unit` (a
            preference pair) are adjacent, count as one in batch sizes, and are never split up.
        images: each sample's, in order. The list is empty if no sample has any.
    """

    lengths: Tensor
    tokens: dict[str, Tensor]
    samples: dict[str, Tensor] = field(default_factory=dict)
    images: list[tuple[Image, ...]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.images = self.images if any(self.images) else []

    @classmethod
    def from_lists(
        cls,
        token_ids: Sequence[Sequence[int] | np.ndarray],
        token_loss_mask: Sequence[Sequence[bool] | np.ndarray],
        *,
        group: Sequence[int] | None = None,
        unit: Sequence[int] | None = None,
        images: Sequence[tuple[Image, ...]] = (),
        **per_token: Sequence[Sequence[float] | np.ndarray],
    ) -> "Batch":
        """Build a batch from one list per sample. By default each sample is its own group and unit."""
        lengths = [len(ids) for ids in token_ids]

        def flatten(name: str, rows: Sequence[Any], dtype: torch.dtype) -> Tensor:
            if [len(row) for row in rows] != lengths:
                raise ValueError(f"{name} needs one entry for each token of each sample")
            joined = torch.empty(sum(lengths), dtype=dtype)
            for part, row in zip(joined.split(lengths), rows, strict=True):
                part.numpy()[:] = row
            return joined

        if any(len(mask) == 0 or mask[0] for mask in token_loss_mask):
            raise ValueError("each sample needs a first token that is not trained on, since nothing predicts it")
        tokens = {
            "token_ids": flatten("token_ids", token_ids, torch.long),
            "token_loss_mask": flatten("token_loss_mask", token_loss_mask, torch.bool),
            **{name: flatten(name, rows, torch.float32) for name, rows in per_token.items()},
        }
        samples = {
            name: torch.arange(len(lengths)) if ids is None else torch.tensor(ids, dtype=torch.long)
            for name, ids in (("group", group), ("unit", unit))
        }
        return cls(torch.tensor(lengths, dtype=torch.long), tokens, samples, list(images))

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> "Batch":
        """Join batches with the same fields, trees or not. Groups and units of different batches stay apart."""
        if any(b.has_trees for b in batches):
            batches = [replace(b, tokens=b.tokens | b.tree_fields()) for b in batches]
        tokens = {name: torch.cat([b.tokens[name] for b in batches]) for name in batches[0].tokens}
        return cls._joined(batches, tokens)

    @classmethod
    def _joined(cls, batches: Sequence["Batch"], tokens: dict[str, Any], **more: Any) -> Self:
        samples = {name: torch.cat([b.samples[name] for b in batches]) for name in batches[0].samples}
        origin = torch.cat([torch.full((len(b),), index) for index, b in enumerate(batches)])
        for name in ("group", "unit"):
            samples[name] = torch.stack([origin, samples[name]]).unique(dim=1, return_inverse=True)[1]
        images = [own for b in batches for own in b.images or [()] * len(b)]
        return cls(torch.cat([b.lengths for b in batches]), tokens, samples, images, **more)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def mask(self) -> Tensor:
        """A [tokens] mask that is true where a token is trained on."""
        return self.tokens["token_loss_mask"]

    @property
    def starts(self) -> Tensor:
        """The index of each sample's first token, as [samples]."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def trained(self) -> Tensor:
        """The number of tokens that are trained on in each sample, as [samples]."""
        seen = self.mask.int().cumsum_(0)  # `per_sample` would allocate several times as much memory
        return seen[self.lengths.cumsum(0) - 1].long().diff(prepend=self.lengths.new_zeros(1))

    @property
    def largest_id(self) -> int:
        return int(self.tokens["token_ids"].max())

    @property
    def has_trees(self) -> bool:
        """Whether any sample may branch."""
        return "positions" in self.tokens

    @property
    def positions(self) -> Tensor:
        """The number of tokens that each token continues, as [tokens]. In a chain, that is its index in its sample."""
        if self.has_trees:
            return self.tokens["positions"]
        return torch.arange(len(self.mask), device=self.mask.device) - self.per_token(self.starts)

    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """The [samples] parts of a combined reward, by name."""
        return {key.removeprefix(REWARD_PART): own for key, own in self.samples.items() if key.startswith(REWARD_PART)}

    def prompts(self) -> list[np.ndarray]:
        """Return the leading ids of each sample that others could share with it.

        They end before its first trained token, before it first branches, and before its last token.
        """
        ends = self.mask.clone()
        if self.has_trees:
            ends |= self.positions != torch.arange(len(ends)) - self.per_token(self.starts)
        cuts = self.lengths.cumsum(0).numpy()
        ends.numpy()[cuts - 1] = True
        rows = zip(
            np.split(self.tokens["token_ids"].numpy(), cuts[:-1]), np.split(ends.numpy(), cuts[:-1]), strict=True
        )
        return [ids[: own.argmax()] for ids, own in rows]

    def mask_out(self, samples: Tensor) -> None:
        """Train on no token of the samples for which the [samples] mask is true."""
        self.mask.logical_and_(~self.per_token(samples))

    def fetched(self) -> "Batch":
        """Return the batch with its tokens in this process, which only those of a `StoredBatch` are not."""
        return self

    def tree_fields(self) -> dict[str, Tensor]:
        """Return the per-token fields that describe the samples as trees, whether or not they branch."""
        chains = torch.zeros_like(self.mask, dtype=torch.int32)
        return {"positions": self.positions, "call_index": self.tokens.get("call_index", chains)}

    def rows(self, name: str) -> tuple[Tensor, ...]:
        """Split a per-token field into one tensor for each sample."""
        return self.tokens[name].split(self.lengths.tolist())

    def per_token(self, values: Tensor) -> Tensor:
        """Expand [samples] values to [tokens], by repeating each for its sample's tokens."""
        return values.repeat_interleave(self.lengths, dim=0, output_size=len(self.tokens["token_ids"]))

    def per_sample(self, values: Tensor) -> Tensor:
        """Reduce [tokens] values to [samples], by summing over each sample's trained tokens."""
        owner = self.per_token(torch.arange(len(self), device=values.device))
        return values.new_zeros(len(self)).index_add(0, owner, values.where(self.mask, 0))

    def units(self) -> list[list[int]]:
        """List the sample indices of each unit, in order."""
        sizes = self.samples["unit"].unique_consecutive(return_counts=True)[1]
        return [part.tolist() for part in torch.arange(len(self)).split(sizes.tolist())]

    def token_indices(self, indices: Sequence[int] | Tensor) -> Tensor:
        """Return the indices of the given samples' tokens in the per-token fields."""
        indices = torch.as_tensor(indices, dtype=torch.long, device=self.lengths.device)
        lengths = self.lengths[indices]
        shift = (self.starts[indices] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return shift + torch.arange(len(shift), device=shift.device)

    def select(self, indices: Sequence[int] | Tensor) -> "Batch":
        """Copy the given samples, in the given order, into a new batch."""
        indices = torch.as_tensor(indices, dtype=torch.long, device=self.lengths.device)
        where = self.token_indices(indices)
        return Batch(
            self.lengths[indices],
            {name: values[where] for name, values in self.tokens.items()},
            {name: values[indices] for name, values in self.samples.items()},
            [self.images[index] for index in indices.tolist()] if self.images else [],
        )

    def split(self, size: int) -> list["Batch"]:
        """Cut into batches of `size` units; the last may be smaller."""
        units = self.units()
        return [self.select([i for unit in units[at : at + size] for i in unit]) for at in range(0, len(units), size)]

    def to(self, device: torch.device) -> "Batch":
        return Batch(
            to_device(self.lengths, device),
            {name: to_device(values, device) for name, values in self.tokens.items()},
            {name: to_device(values, device) for name, values in self.samples.items()},
            self.images,
        )
