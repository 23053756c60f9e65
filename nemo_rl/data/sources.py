"""One entry of `data.train` or `data.validation`: its rows, read as samples. No tokenizer is involved."""

import bisect
import difflib
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl import plugins
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.layouts import USUAL_NAMES, Columns, Sample, recognise
from nemo_rl.data.named import SETS, NamedSet, find_set, squash
from nemo_rl.data.prompt_files import PromptFiles
from nemo_rl.data.readers.files import COMPRESSIONS, FORMATS, find_files, read_file
from nemo_rl.data.readers.rows import BadRow, MemoryRows, Row, Rows, fold
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

LAYOUT_NAMES = ("ResponseDataset", "openai_format", "BinaryPreferenceDataset", "PreferenceDataset")
CHECKED_ROWS = 2_000_000
"""The most rows of one dataset that are checked before training starts."""
ROWS_FOR_COLUMNS = 100


class Origin:
    """Where a dataset's rows are: in `files`, on the `hub`, or made by code. Finding out reads none of them."""

    def __init__(self, config: DatasetConfig, key: str) -> None:
        self.config, self.key = config, key
        name, path = config.dataset_name, config.data_path
        self.named = find_set(name) if name else None
        self.function, self.hub, self.files = None, None, []
        validating = key.startswith("data.validation")
        if validating and config.split_validation_size:
            raise UserError(f"{key}.split_validation_size holds rows out of training; move it to data.train")
        usual = ["validation", "test"] if validating else ["train"]
        own = self.named and (self.named.validation if validating else self.named.train)
        self.splits = [config.split] if config.split else list(dict.fromkeys([own, *usual] if own else usual))
        self.subset = config.subset or (self.named and self.named.subset)

        if name and not self.named and squash(name) not in map(squash, LAYOUT_NAMES):
            if ":" in name or ("." in name and "/" not in name and not name.lower().endswith(FORMATS + COMPRESSIONS)):
                self.function = plugins.load(name, f"{key}.dataset_name")
                return
            if path or not _is_hub_name(name):
                known = [*LAYOUT_NAMES, *(named.name for named in SETS)]
                near = difflib.get_close_matches(name.lower(), [entry.lower() for entry in known], 1)
                hint = f"did you mean {next(k for k in known if k.lower() == near[0])}?" if near else None
                hint = hint or f"files go in {key}.data_path, and the names are {', '.join(known)}"
                raise UserError(f"{key}.dataset_name={name} is not known; {hint}")
            path = name
        if path:
            self.files = find_files(path, self.splits, self.subset, strict=bool(config.split))
            if not self.files and not _is_hub_name(path):
                raise UserError(f"{key}.data_path={path}: there is no such file ({Path(path).expanduser().absolute()})")
            self.hub = None if self.files else path
        elif self.named:
            self.hub = self.named.hub
        else:
            raise UserError(f"{key} names no data; set {key}.data_path to a file, or {key}.dataset_name to a named set")

    def open(self) -> list[Rows]:
        config = self.config
        if self.files:
            keys = [value for name, value in config if name.endswith("_key") and value]
            headers = USUAL_NAMES | {fold(name) for name in [*keys, *(c for named in SETS for c in named.columns)]}
            return [read_file(path, encoding=config.encoding, headers=headers) for path in self.files]
        if self.hub:
            from nemo_rl.data.readers.arrow_files import read_hub

            return [read_hub(self.hub, self.subset, self.splits, self.key)]
        if self.named and self.named.generate:
            return [MemoryRows(self.named.name, self.named.generate())]
        assert self.function
        try:
            rows = self.function(config.data_path) if config.data_path else self.function()
            return [MemoryRows(str(config.dataset_name), list(itertools.islice(rows, config.max_samples)))]
        except Exception as error:
            raise UserError(
                f"{self.key}.dataset_name={config.dataset_name} raised {plugins.describe(error)}"
            ) from error


class Table:
    """One file's rows with their layout."""

    def __init__(self, rows: Rows, origin: Origin, kind: Kind) -> None:
        self.rows, self._kind = rows, kind
        first = []
        for index in range(min(len(rows), ROWS_FOR_COLUMNS)):
            with self._blame(index):
                first.append(rows[index])
        with self._blame(0):
            config, key = origin.config, origin.key
            columns = Columns((str(name) for row in first for name in row), config, key)
            self.named = origin.named or (None if config.input_key else _recognise_set(columns))
            self._adapt = self.named and self.named.adapt
            if self.named:
                self._renamed = {name: columns.find(name) for name in self.named.columns}
                if absent := [name for name, found in self._renamed.items() if not found]:
                    raise BadRow(f"{self.named.name} has a column `{absent[0]}`, but the columns here are {columns}")
                columns = self._columns_of(self.named, columns, config, key)
            self.layout = recognise(columns, kind, first[0])

    def read(self, index: int) -> tuple[Sample, Row]:
        try:
            row = self.rows[index]
            if self._adapt:
                row = row | self._adapted(row)
            return self.layout.read(row), row
        except BadRow as error:
            raise UserError(f"{self.rows.source(index)}: {error}") from error

    def _adapted(self, row: Row) -> Row:
        assert self.named and self._adapt
        try:
            return self._adapt(
                row | {name: row.get(found or name) for name, found in self._renamed.items()}, self._kind
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadRow(f"this is not a row of {self.named.name} ({type(error).__name__}: {error})") from error

    def _columns_of(self, named: NamedSet, columns: Columns, config: DatasetConfig, key: str) -> Columns:
        """The columns once the set's adapter has run, with the set's own as the default keys."""
        keys = {"input_key": named.prompt, "output_key": named.answer if self._kind == "prompt" else named.reply}
        config = config.model_copy(update={name: getattr(config, name) or value for name, value in keys.items()})
        return Columns(columns.names, config, key)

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


def _recognise_set(columns: Columns) -> NamedSet | None:
    return next((named for named in SETS if named.distinctive and all(map(columns.find, named.columns))), None)


def _is_hub_name(name: str) -> bool:
    """`owner/name`, unless it looks more like a mistyped path."""
    is_file = name.lower().endswith((*FORMATS, *COMPRESSIONS, ".txt"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_file and not Path(name).parent.is_dir()
