"""One entry of `data.train` or `data.validation`: its rows, read as samples. No tokenizer is involved."""

import bisect
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.layouts import Sample
from nemo_rl.data.named import recognise_set
from nemo_rl.data.origins import Origin
from nemo_rl.data.prompt_files import PromptFiles
from nemo_rl.data.readers.rows import BadRow, Row, Rows
from nemo_rl.data.recognition import Columns, recognise
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

CHECKED_ROWS = 2_000_000
"""The most rows of one dataset that are checked before training starts."""
ROWS_FOR_COLUMNS = 100


class Table:
    """One file's rows with their layout."""

    def __init__(self, rows: Rows, origin: Origin, kind: Kind) -> None:
        self.rows = rows
        self._kind: Kind = kind
        config, key, names = origin.config, origin.key, {}
        for index in range(min(len(rows), ROWS_FOR_COLUMNS)):
            with self._blame(index):
                names |= dict.fromkeys(map(str, rows[index]))
        with self._blame(0):
            columns = Columns(names, config, key)
            keyed = config.input_key or config.prompt_key or config.chat_key
            self.named = named = origin.named or (None if keyed else recognise_set(columns.find))
            if named and not named.has_replies and kind != "prompt" and not (config.output_key or config.chosen_key):
                raise UserError(f"{key}: {named.name} has prompts and answers for a reward, but no replies to learn")
            self._adapter = named.adapter if named else None
            if named and self._adapter:
                self._needs = {name: columns.find(name) or "" for name in self._adapter.needs}
                if absent := [name for name, found in self._needs.items() if not found]:
                    raise BadRow(f"{named.name} has a column `{absent[0]}`, but the columns here are {columns}")
                adds = self._adapter.adds if kind != "prompt" else self._adapter.adds_to_prompts
                columns = Columns([*names, *adds], config, key)
            self.layout = recognise(columns, kind, rows[0])

    def read(self, index: int) -> tuple[Sample, Row]:
        try:  # Not `_blame`, as this runs for every row of a large file.
            row = self.rows[index]
            if self._adapter:
                row = row | self._adapted(row)
            return self.layout.read(row), row
        except BadRow as error:
            raise UserError(f"{self.rows.source(index)}: {error}") from error

    def _adapted(self, row: Row) -> Row:
        assert self.named and self._adapter
        try:
            return self._adapter.adapt(row | {name: row[found] for name, found in self._needs.items()}, self._kind)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadRow(f"this is not a row of {self.named.name} ({type(error).__name__}: {error})") from error

    @contextmanager
    def _blame(self, index: int) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            raise UserError(f"{self.rows.source(index)}: {error}") from error


class Source:
    """The rows of all of a dataset's files, numbered as one."""

    def __init__(self, config: DatasetConfig, key: str, kind: Kind) -> None:
        origin = Origin(config, key)
        self._prompt_files = PromptFiles(config, key)
        self.label = config.data_path or str(config.dataset_name)
        self._tables = [Table(rows, origin, kind) for rows in origin.open() if len(rows)]
        if not self._tables:
            raise UserError(f"{key}: {self.label} holds no rows")
        if len(origin.files) == 1:
            self.label = str(origin.files[0])
        self._starts = [0, *itertools.accumulate(len(table.rows) for table in self._tables)]
        self._size = min(self._starts[-1], config.max_samples or self._starts[-1])
        named = self._tables[0].named
        self.env_name = config.env_name or (named.env_name if named else "math")
        self.layout = "; ".join(dict.fromkeys(str(table.layout) for table in self._tables))
        if named:
            self.layout = f"{named.name}, {self.layout}"

    def __len__(self) -> int:
        return self._size

    def where(self, index: int) -> str:
        table, index = self._locate(index)
        return table.rows.source(index)

    def read(self, index: int) -> tuple[Sample, Row]:
        """A row's sample, and the columns for its reward. Raises Unusable for a row to drop."""
        table, index = self._locate(index)
        sample, row = table.read(index)
        self._prompt_files.apply(sample)
        columns = {name: value for name, value in row.items() if name not in (table.layout.prompt, table.layout.chat)}
        if sample.ground_truth is not None:
            columns["ground_truth"] = sample.ground_truth
        return sample, columns

    def check(self) -> None:
        """Read every row once, so that a malformed one stops the run now rather than hours in."""
        step = -(-len(self) // CHECKED_ROWS)
        if step > 1:
            logger.warning(f"{self.label} has {len(self):,} rows: one in {step} is checked now, the rest when used")
        for table, start in zip(self._tables, self._starts, strict=False):
            for index in range(0, min(len(table.rows), len(self) - start), step):
                try:  # noqa: SIM105 (suppress() would add a third to the time of this loop)
                    table.read(index)
                except Unusable:
                    pass

    def _locate(self, index: int) -> tuple[Table, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._tables[number], index - self._starts[number]
