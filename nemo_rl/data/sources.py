"""Reads one entry of `data.train` or `data.validation` as parsed rows. No tokenizer is involved."""

import bisect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data import notices
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.formats.columns import AgentColumns, ParsedRow
from nemo_rl.data.formats.images import TAG, place_images
from nemo_rl.data.formats.messages import IMAGE
from nemo_rl.data.formats.named import recognise_set
from nemo_rl.data.formats.prompt_files import PromptFiles
from nemo_rl.data.formats.recognition import ANSWER, Columns, recognise
from nemo_rl.data.formats.tasks import AGENT, READERS
from nemo_rl.data.origins import Origin
from nemo_rl.data.readers.csv_files import CsvRows
from nemo_rl.data.readers.rows import BadRow, Row, Rows, fold
from nemo_rl.data.readers.text_files import TextRows
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

CHECKED_ROWS = 2_000_000
"""The most rows of one dataset that are checked before training starts."""
ROWS_FOR_COLUMNS = 100
_SET_IS_VLM = "set policy.is_vlm=true (for `eval`, generation.is_vlm=true)"
CHECKED_ANSWERS, LONGEST_CHECKED_ANSWER = 20_000, 200
UNREAD = 0
"""The entry of `Source.prompts` for a row that was not checked."""


class Table:
    """The rows of one file, with the column map that was recognised from its first rows."""

    def __init__(self, rows: Rows, origin: Origin, kind: Kind, folders: list[Path] | None, rewards: list[str]) -> None:
        """`folders` are where images are looked for, if the model takes any. `rewards` are the built-in ones."""
        self.rows, self._folders = rows, folders
        self.task_readers: list[Callable[[Row], object]] = []
        """Functions that refuse or drop the rows that the environment could not score."""
        self._kind: Kind = kind
        config, key, names = origin.config, origin.key, {}
        first_rows = range(min(len(rows), ROWS_FOR_COLUMNS))
        for index in first_rows:
            with self._errors_at_row(index):
                names |= dict.fromkeys(map(str, rows[index]))
        with self._errors_at_row(0):
            columns = Columns(names, config, key)
            if AGENT in rewards:
                answer = columns.given("output_key") or (columns.find(*ANSWER) if len(rewards) > 1 else None)
                self.layout = AgentColumns("", kind, answer=answer)
                self.named, self._adapter, self._folders, self.set_name = origin.named, None, None, None
                self.notices: list[str] = []
                return
            keyed = config.input_key or config.prompt_key or config.chat_key
            self.named = named = origin.named or (None if keyed else recognise_set(columns.find, kind))
            fix = f"; if this is your own data, override with ~{key}.dataset_name" if origin.named else ""
            if named and not named.has_replies and kind != "prompt" and not (config.output_key or config.chosen_key):
                raise UserError(
                    f"{key}: {named.name} has prompts and answers for a reward, but no replies to learn{fix}"
                )
            self._adapter = named.adapter_for(kind) if named else None
            if named and self._adapter:
                self._needs = {name: columns.find(name) or "" for name in self._adapter.needs}
                if absent := [name for name, found in self._needs.items() if not found]:
                    raise BadRow(f"{named.name} has a column `{absent[0]}`, but the columns here are {columns}{fix}")
                adds = self._adapter.adds if kind != "prompt" else self._adapter.adds_to_prompts
                columns = Columns([*names, *adds], config, key)
            layout = recognise(columns, kind, rows[0], adapted=bool(self._adapter))
            self.layout = layout = replace(layout, cells=isinstance(rows, CsvRows))

            self.notices = []
            self._images = columns.given("image_key") or columns.find("images", "image", "image_path", "image_url")
            if self._images and folders is None:
                self.notices.append(f"{key}: the model does not see `{self._images}`; for images, {_SET_IS_VLM}")
            self.set_name = named.name if named else None
            if named and config.data_path and (named.generate or not all(map(columns.find, named.columns))):
                self.set_name = None
                scored = f", yet it is scored by `{named.env_name}`" if kind == "prompt" and not config.env_name else ""
                self.notices.append(f"{key}.data_path={config.data_path} is not a copy of {named.name}{scored}{fix}")
            if config.sample_by and not isinstance(rows, TextRows):
                self.notices.append(f"{key}.sample_by={config.sample_by} has no effect except on files of plain text")
            if layout.text:
                self._folders = None
                self.notices += notices.ignored_by_plain_text(config, key)
            elif not self.set_name:
                self.notices += notices.unused_text(layout, columns, (rows[index] for index in first_rows), key)
                self.notices += notices.messages_as_text(layout, rows[0], key)
                self.notices += () if config.output_key else notices.ambiguous_answers(layout, columns, key)

    def read(self, index: int, *, whole: bool = True) -> tuple[ParsedRow, Row]:
        """Return a row both parsed and raw. If `whole` is false, only the headers of its images are checked."""
        try:  # Not `_blame`, as this runs for every row of a large file.
            row = self.rows[index]
            if self._adapter:
                row = row | self._adapted(row)
            sample = self.layout.read(row)
            if self._folders is not None:
                cell = next((value for name, value in row.items() if fold(name) == fold(self._images)), None)
                place_images(sample, cell, self._folders, whole=whole)
            elif any("images" in turn for turn in sample.messages):
                raise BadRow(f"a message has an image; {_SET_IS_VLM}, with a model that has a vision tower")
            for reader in self.task_readers:
                reader({"ground_truth": sample.ground_truth} | row)
            return sample, row
        except BadRow as error:
            raise UserError(f"{self.rows.source(index)}: {error}") from error

    def _adapted(self, row: Row) -> Row:
        assert self.named and self._adapter
        try:
            return self._adapter.adapt(row | {name: row[found] for name, found in self._needs.items()}, self._kind)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadRow(f"this is not a row of {self.named.name} ({type(error).__name__}: {error})") from error

    @contextmanager
    def _errors_at_row(self, index: int) -> Iterator[None]:
        """Turn a `BadRow` into a `UserError` that names the row's file and line."""
        try:
            yield
        except BadRow as error:
            raise UserError(f"{self.rows.source(index)}: {error}") from error


class Source:
    """One dataset of a recipe: the rows of all its files, under one index.

    `key` is its key in the recipe, for messages, and `validating` says that it is a validation set. The environment
    `default_env` scores it unless its config or its named dataset gives another. `own_rewards` maps each environment
    that runs a user's code, whose rows need no answer, to the built-in rewards that it is combined with. `images` says
    whether the model takes images.
    """

    def __init__(
        self,
        config: DatasetConfig,
        key: str,
        kind: Kind,
        *,
        validating: bool = False,
        default_env: str = "math",
        own_rewards: Mapping[str, list[str]] = MappingProxyType({}),
        images: bool = False,
    ) -> None:
        self.key = key
        self._kind: Kind = kind
        origin = Origin(config, key, validating=validating)
        self._prompt_files = PromptFiles(config, key)
        self.label = config.data_path or str(config.dataset_name)
        rewards = own_rewards.get(config.env_name or (origin.named.env_name if origin.named else default_env), [])
        self.for_agent, self._takes_images = AGENT in rewards, images and AGENT not in rewards
        self._tables = [
            Table(rows, origin, kind, origin.image_folders(number) if images else None, rewards)
            for number, rows in enumerate(origin.open(prose=kind == "conversation"))
            if len(rows)
        ]
        if not self._tables:
            raise UserError(f"{key}: {self.label} holds no rows")
        if len(origin.files) == 1:
            self.label = str(origin.files[0])
        self._starts = [0, *itertools.accumulate(len(table.rows) for table in self._tables)]
        self._size = min(self._starts[-1], config.max_samples or self._starts[-1])
        self._first_pieces: np.ndarray | None = None
        self.has_text = any(table.layout.text for table in self._tables)
        named = self._tables[0].named
        self.has_own_env = bool(config.env_name or named)
        self.env_name = config.env_name or (named.env_name if named else default_env)
        self.unanswered: str | None = None
        """The `file:line` of the first prompt that has no answer. `check` sets it."""
        self.answers: dict[str, int] = {}
        """Different short reference answers, each with the index of its first row. `check` fills it."""
        self.text_prompts = False
        """Whether a row gives its prompt as a string, and not as messages. `check` sets it."""
        self.prompts = np.empty(0, np.int64)
        """A hash of each row's prompt, if `check` was asked for them. It is only good within this process."""
        own, built_in = self.env_name in own_rewards, own_rewards.get(self.env_name, [self.env_name])
        for table in self._tables:
            table.layout = replace(table.layout, optional_answer=own or self.env_name in READERS)
            table.task_readers = [READERS[name] for name in built_in if name in READERS and kind == "prompt"]
        self.layout = "; ".join(dict.fromkeys(str(table.layout) for table in self._tables))
        if name := self._tables[0].set_name:
            self.layout = f"{name}, {self.layout}"
        self.places: set[object] = {file.resolve() for file in origin.files} or {
            (origin.hub or config.data_path, config.subset, self.where(0))
        }
        """Identifies the files or the split that is read. Two sources share an item only if they share rows."""
        found = [*notices.ignored_keys(origin, kind, for_agent=self.for_agent)]
        found += [notice for table in self._tables for notice in table.notices]
        for notice in dict.fromkeys(found):
            logger.warning(notice)

    def __len__(self) -> int:
        return self._size

    @property
    def columns(self) -> list[str]:
        """The names of the first row's columns."""
        return list(self._tables[0].rows[0])

    def where(self, index: int) -> str:
        """Return a row's `file:line`."""
        (table, row), number = self._locate(index), self.piece(index)[1]
        return table.rows.source(row) + f" (piece {number + 1})" * bool(number)

    def split(self, pieces: np.ndarray) -> None:
        """Let each row count as this many from now on. It is called once, after `check`."""
        if len(long := np.flatnonzero(pieces > 1)):
            logger.info(f"Split {len(long):,} long document(s) of {self.label} into {pieces[long].sum():,} pieces")
            self._first_pieces = first = pieces.cumsum() - pieces
            self._size = int(pieces.sum())
            if len(self.prompts):  # The pieces of one document may be held out one by one.
                self.prompts = self.prompts.repeat(pieces) + np.arange(self._size) - first.repeat(pieces)

    def piece(self, index: int) -> tuple[int, int]:
        """Return the index that a row had before `split`, and which piece of that row it is, counted from 0."""
        if self._first_pieces is None:
            return index, 0
        row = int(self._first_pieces.searchsorted(index, "right")) - 1
        return row, index - int(self._first_pieces[row])

    def read(self, index: int) -> tuple[ParsedRow, Row]:
        """Return a parsed row and the columns for its reward function. Raise `Unusable` if it is to be dropped."""
        table, index = self._locate(index)
        sample, row = table.read(index)
        self._prompt_files.apply(sample)
        columns, answer = dict(row), table.layout.answer
        if self._kind == "prompt" and (answer or sample.ground_truth is not None):
            # A column of that name is the user's own, and stays as it is. Messages stand for their last one's text.
            own = row.get(answer, sample.ground_truth) if answer and fold(answer) == "ground_truth" else None
            is_turns = isinstance(own, list) and own and isinstance(own[-1], dict) and "role" in own[-1]
            columns["ground_truth"] = sample.ground_truth if own is None or is_turns else own
        return sample, columns

    def check(self, special_tokens: Iterable[str] = (), *, hash_prompts: bool = False, every_row: bool = False) -> None:
        """Read the rows once, so that a malformed one stops the run now rather than hours in.

        Of a very large dataset only some are read, unless `every_row` is true. Warn about damaged LaTeX, and about one
        of the `special_tokens` in a message of the user, the system or a tool.
        """
        step = 1 if every_row else -(-len(self) // CHECKED_ROWS)
        self.prompts = np.full(len(self) if hash_prompts else 0, UNREAD, np.int64)
        if step > 1:
            logger.warning(f"{self.label} has {len(self):,} rows: one in {step} is checked now, the rest when used")
        no_images, suspect = self._takes_images, notices.SuspectText(special_tokens)
        for table, start in zip(self._tables, self._starts, strict=False):
            for index in range(0, min(len(table.rows), len(self) - start), step):
                try:
                    sample, row = table.read(index, whole=False)
                except Unusable:
                    self.prompts[start + index : start + index + 1] = hash((id(self), start + index))  # like no other
                    continue
                if not self.for_agent:
                    suspect.read(sample, row.get(table.layout.answer or ""), table.rows, index)
                if hash_prompts:
                    self.prompts[start + index] = _prompt_hash(sample)
                if self._kind == "prompt":
                    self._note(sample, row.get(table.layout.prompt or ""), start + index)
                no_images = no_images and not any("images" in turn for turn in sample.messages)
        for notice in suspect.warnings():
            logger.warning(notice)
        if no_images:
            columns = ", ".join(f"`{name}`" for name in self.columns)
            logger.warning(f"{self.label} has no images; if one of {columns} holds them, set {self.key}.image_key")

    def _note(self, sample: ParsedRow, prompt: object, index: int) -> None:
        """Record what the rewards need to know of a row. `prompt` is the cell of its prompt."""
        if (answer := sample.ground_truth) is None:
            self.unanswered = self.unanswered or self.where(index)
        elif len(answer) <= LONGEST_CHECKED_ANSWER and len(self.answers) < CHECKED_ANSWERS:
            self.answers.setdefault(answer.strip(), index)
        if not self.text_prompts and isinstance(prompt, str):  # In a CSV file, it may spell out messages.
            self.text_prompts = prompt.replace(TAG, IMAGE) in sample.context[-1]["content"]

    def _locate(self, index: int) -> tuple[Table, int]:
        index = self.piece(index)[0]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._tables[number], index - self._starts[number]


def _prompt_hash(sample: ParsedRow) -> int:
    """Hash the messages before a row's last reply, with their images, leaving aside differences of spacing."""
    if sample.text:
        return hash(sample.text)
    turns = sample.context + (sample.replies[0] if sample.replies else [])
    end = max((number for number, turn in enumerate(turns, 1) if turn["role"] != "assistant"), default=len(turns))
    return hash(tuple((turn["role"], *turn["content"].split(), *turn.get("images", ())) for turn in turns[:end]))
