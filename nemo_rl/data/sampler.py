"""Draws full batches in an order that depends only on the seed and the epoch."""

import copy
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nemo_rl.data.dataset import Dataset
from nemo_rl.data.examples import Dropped, Example, Prompt
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


class BatchSampler:
    """Draws batches of `batch_size` examples, replacing each dropped row by the next one.

    Rows at the end of an epoch that do not fill a batch are skipped, as with `drop_last`. `max_epochs=-1` sets no
    limit. `split_by_prompt` is the argument of `load_data`, which the state records for a resumed run.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int,
        max_epochs: int,
        split_by_prompt: bool = False,
    ) -> None:
        self._split = {"split_by_prompt": 1} if split_by_prompt else {}
        self._dataset, self._batch_size = dataset, batch_size
        self._shuffle, self._seed, self._max_epochs = shuffle, seed, max_epochs
        if len(dataset) < batch_size:
            raise self._too_few(f"{len(dataset):,} training rows")
        self.epoch, self._position = 0, 0
        self._put_back: list[int] = []
        self._order: tuple[int, np.ndarray] | None = None
        self._counts = {"cut": 0, "dropped": 0}

    @property
    def total_batches(self) -> int | None:
        """The most batches in all epochs, or None with no limit. Dropped rows may make it fewer."""
        return None if self._max_epochs < 0 else len(self._dataset) // self._batch_size * self._max_epochs

    def next_batch(self) -> list[Any] | None:
        """Return the next batch of examples, or None after the last epoch."""
        while self._max_epochs < 0 or self.epoch < self._max_epochs:
            from_start, batch = self._position == 0, []
            while len(batch) < self._batch_size and self._position < len(self._dataset):
                example = self._example(self._index(self._position))
                self._position += 1
                if isinstance(example, Dropped):
                    self._counts["dropped"] += 1
                else:
                    batch.append(example)
            if len(batch) == self._batch_size:
                self._counts["cut"] += sum(getattr(example, "cut", False) for example in batch)
                return self._with_those_put_back(batch)
            if from_start:
                raise self._too_few(f"{len(batch):,} usable rows of {len(self._dataset):,}")
            self.epoch, self._position = self.epoch + 1, 0
        return None

    def put_back(self, prompts: Sequence[Prompt]) -> None:
        """Give out these prompts in place of as many of the next, which the caller has taken from `lookahead`."""
        self._put_back = [prompt.index for prompt in prompts] + self._put_back[len(prompts) :]

    def _with_those_put_back(self, batch: list[Any]) -> list[Any]:
        indices, self._put_back = self._put_back[: len(batch)], self._put_back[len(batch) :]
        for place, example in enumerate(map(self._example, indices)):
            if not isinstance(example, Dropped):  # a resumed run may allow less length
                batch[place] = example
        return batch

    def _example(self, index: int) -> Example | Dropped:
        if isinstance(example := self._dataset[index], Prompt):
            example.index = index
        return example

    def take_counts(self) -> dict[str, int]:
        """Return the numbers of rows that were `cut` (truncated) and `dropped` since the last call."""
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        return counts

    def lookahead(self) -> Self:
        """Return a copy that draws the coming batches, without moving this sampler or adding to its counts."""
        ahead = copy.copy(self)
        ahead.take_counts()  # gives the copy counters of its own
        return ahead

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "position": self._position, "rows": len(self._dataset), **self._split}
        return state | ({"put_back": self._put_back} if self._put_back else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._position, self._put_back = state["epoch"], state["position"], state.get("put_back", [])
        if state["rows"] != len(self._dataset):
            self._position, self._put_back = 0, []
            logger.warning(
                f"The checkpoint was trained on {state['rows']:,} rows and there are now {len(self._dataset):,}, "
                f"so epoch {self.epoch + 1} starts again"
            )

    def _index(self, position: int) -> int:
        if not self._shuffle:
            return position
        if self._order is None or self._order[0] != self.epoch:
            order = np.arange(len(self._dataset), dtype=np.uint32)
            np.random.default_rng([self._seed % 2**64, self.epoch + 1]).shuffle(order)
            self._order = self.epoch, order
        return int(self._order[1][position])

    def _too_few(self, rows: str) -> UserError:
        return UserError(
            f"{self._dataset.label} has {rows}, fewer than one batch of {self._batch_size}; add rows, or lower the "
            "batch size (grpo.num_prompts_per_step, or policy.train_global_batch_size without generation)"
        )
