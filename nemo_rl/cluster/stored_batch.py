"""`StoredBatch`, a batch whose tokens stay in the object store while the driver plans what to do with them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.cluster.handle import Handle

type Fields = Handle[dict[str, Tensor]]
type Span = tuple[Fields, str, int]
"""Where one sample's values are: among which stored fields, under which name, and from which index on."""

_FETCHES_AT_ONCE = 8


def spans(handle: Fields, names: Sequence[str], lengths: Tensor) -> dict[str, list[Span]]:
    """Return, for each of the stored fields, the spans of the samples that lie in it end to end."""
    starts = (lengths.cumsum(0) - lengths).tolist()
    return {name: [(handle, name, start) for start in starts] for name in names}


@dataclass(kw_only=True)
class StoredBatch(Batch):
    """A batch of chains, in which each per-token field is a list with a `Span` for each sample.

    It can be selected from, split, concatenated, masked by sample and given to a trainer, whose `infer` then returns
    such fields. To read its tokens, take `fetched()`.
    """

    tokens: dict[str, Any] = field(kw_only=False)
    trained_counts: Tensor
    prompt_ids: list[np.ndarray]
    id_bound: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Describe a batch. Its tokens go into the object store when a worker returns the result."""
        if batch.has_trees:
            raise ValueError("a batch with trees cannot be stored")
        once: dict[bytes, np.ndarray] = {}
        return cls(
            batch.lengths,
            spans(Handle.of(batch.tokens), list(batch.tokens), batch.lengths),
            batch.samples,
            batch.images,
            trained_counts=batch.trained,
            prompt_ids=[once.setdefault(ids.tobytes(), ids.astype(np.int32)) for ids in batch.prompts()],
            id_bound=batch.largest_id,
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Any]) -> Self:
        return cls._joined(
            batches,
            {name: [span for own in batches for span in own.tokens[name]] for name in batches[0].tokens},
            trained_counts=torch.cat([own.trained_counts for own in batches]),
            prompt_ids=[ids for own in batches for ids in own.prompt_ids],
            id_bound=max(own.id_bound for own in batches),
        )

    @property
    def trained(self) -> Tensor:
        return self.trained_counts

    @property
    def largest_id(self) -> int:
        return self.id_bound

    def prompts(self) -> list[np.ndarray]:
        return self.prompt_ids

    def mask_out(self, samples: Tensor) -> None:
        self.trained_counts = self.trained_counts.where(~samples, 0)

    def select(self, indices: Sequence[int] | Tensor) -> Self:
        indices = torch.as_tensor(indices, dtype=torch.long)
        chosen = indices.tolist()
        return replace(
            self,
            lengths=self.lengths[indices],
            tokens={name: [own[index] for index in chosen] for name, own in self.tokens.items()},
            samples={name: values[indices] for name, values in self.samples.items()},
            images=[self.images[index] for index in chosen] if self.images else [],
            trained_counts=self.trained_counts[indices],
            prompt_ids=[self.prompt_ids[index] for index in chosen],
        )

    def fetched(self) -> Batch:
        lengths, wanted = self.lengths.tolist(), {}
        for name, own in self.tokens.items():
            for sample, (handle, stored_name, start) in enumerate(own):
                wanted.setdefault(handle, []).append((name, sample, stored_name, start))
        rows: dict[str, list[Any]] = {name: [None] * len(self) for name in self.tokens}

        def fetch(handle: Fields) -> None:
            fields = handle()
            for name, sample, stored_name, start in wanted[handle]:  # copies, so that others' samples are not kept
                rows[name][sample] = fields[stored_name][start : start + lengths[sample]].clone()

        with ThreadPoolExecutor(_FETCHES_AT_ONCE, "nemo_rl fetch") as threads:
            list(threads.map(fetch, wanted))
        tokens = {name: torch.cat(rows.pop(name)) for name in self.tokens}
        batch = Batch(self.lengths, tokens, dict(self.samples), self.images)
        batch.mask_out(self.trained_counts == 0)
        return batch
