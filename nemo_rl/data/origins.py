"""Resolves a dataset's `dataset_name` and `data_path` to the place that its rows come from."""

import difflib
import itertools
import os
import re
from functools import partial
from pathlib import Path

from nemo_rl import plugins
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.formats.named import SETS, find_set, normalized_name
from nemo_rl.data.formats.recognition import USUAL_NAMES
from nemo_rl.data.readers.files import COMPRESSIONS, FORMATS, find_files, read_file
from nemo_rl.data.readers.hub_datasets import download, read_hub
from nemo_rl.data.readers.rows import MemoryRows, Rows, fold
from nemo_rl.data.readers.text_files import SUFFIXES
from nemo_rl.errors import UserError

LAYOUT_NAMES = ("ResponseDataset", "openai_format", "BinaryPreferenceDataset", "PreferenceDataset", "NemoGymDataset")
"""NeMo-RL's names for a local file. The columns decide the format under each."""


class Origin:
    """Where a dataset's rows are: in local `files`, on the `hub`, from a user's `function` or a `named` generator.

    Constructing one checks the names and paths, but reads no rows and does not contact the Hub. `key` is the dataset's
    key in the recipe, for messages. `validating` makes the validation split the default.
    """

    def __init__(self, config: DatasetConfig, key: str, *, validating: bool = False) -> None:
        self.config, self.key, self.validating = config, key, validating
        name, path = config.dataset_name, config.data_path
        self.named = named = find_set(name) if name else None
        self.files: list[Path] = []
        self.hub, self.function = None, None
        self._folder = False

        if validating and config.split_validation_size:
            raise UserError(f"{key}.split_validation_size holds rows out of training; move it to data.train")
        usual = ["validation", "test"] if validating else ["train"]
        own = [named.validation if validating else named.train] if named else []
        self._splits = [config.split] if config.split else list(dict.fromkeys(own + usual))
        self._subset = config.subset or (named.subset if named else None)
        self._pattern = (
            named.files.format(split=self._splits[0], subset=self._subset) if named and named.files else None
        )

        if path and named and named.tasks:
            raise UserError(f"{key}.data_path={path}: {named.name} makes its own rows; remove one of the two keys")
        if name and not named and normalized_name(name) not in map(normalized_name, LAYOUT_NAMES):
            if ":" in name or ("." in name and "/" not in name and not _is_file_name(name)):
                self.function = plugins.load(name, f"{key}.dataset_name")
            elif _is_hub_name(name) and not path:
                self.hub = name
            else:
                raise UserError(f"{key}.dataset_name={name} is not known; {_hint(name, key)}")
        elif path:
            self._find(path)
        elif named:
            self.hub = named.hub
        else:
            raise UserError(f"{key} names no data; set {key}.data_path to a file, or {key}.dataset_name to a named set")

    @property
    def has_splits(self) -> bool:
        """Whether there are splits or subsets for `split` and `subset` to choose from."""
        return bool(self.hub or (self.named and self.named.tasks)) or self._folder

    def image_folders(self, number: int) -> list[Path]:
        """Return the folders in which the relative image paths of `files[number]` are looked up."""
        if self.config.image_folder:
            return [Path(os.path.expanduser(self.config.image_folder))]
        return [*(file.parent for file in self.files[number : number + 1]), Path()]

    def open(self, *, prose: bool = False) -> list[Rows]:
        """Open the rows, downloading them if need be. The list has one item for each file.

        `prose` says that the algorithm can train on plain text.
        """
        config, files = self.config, self.files
        if self.hub and self._pattern and self.named and self.hub == self.named.hub:
            files = download(self.hub, self._pattern, self.key)
        elif self.hub:
            return [read_hub(self.hub, self._subset, self._splits, self.key)]
        if files:
            given = [value for name, value in config if name.endswith("_key") and value]
            adapted = [column for named in SETS if named.adapter for column in named.adapter.needs]
            headers = USUAL_NAMES | {fold(name) for name in given + adapted}
            read = partial(read_file, encoding=config.encoding, headers=headers, sample_by=config.sample_by)
            return [read(path, prose=prose) for path in files]
        if self.named and self.named.generate:
            return [MemoryRows(self.named.name, self.named.generate())]
        if self.named and self.named.tasks:
            return [self.named.tasks(config, self.key, self._splits[0])]
        if isinstance(self.function, Rows):  # a dataset that was passed as an object
            return [self.function]
        assert self.function
        try:
            rows = self.function(config.data_path) if config.data_path else self.function()
            return [MemoryRows(str(config.dataset_name), list(itertools.islice(rows, config.max_samples)))]
        except Exception as error:
            problem = plugins.describe(error)
            raise UserError(f"{self.key}.dataset_name={config.dataset_name} gave no rows: {problem}") from error

    def _find(self, data_path: str) -> None:
        path, subset = Path(data_path).expanduser(), self._subset
        self._folder = path.is_dir() and not (path / "state.json").is_file()
        if self._pattern and path.is_dir() and (files := sorted(path.glob(self._pattern))):
            self.files = files
            return
        if subset and (path / subset).is_dir():
            path /= subset
        elif self.config.subset and path.is_dir():
            raise UserError(f"{self.key}.subset={subset}: there is no folder {path / str(subset)}")
        try:
            self.files = find_files(path, self._splits, strict=bool(self.config.split))
        except UserError as error:
            raise UserError(f"{self.key}.data_path: {error}") from error
        if not self.files:
            if not _is_hub_name(data_path):
                raise UserError(f"{self.key}.data_path={data_path}: there is no file or folder {path.absolute()}")
            self.hub = data_path


def _hint(name: str, key: str) -> str:
    known = {entry.lower(): entry for entry in (*LAYOUT_NAMES, *(named.name for named in SETS))}
    if near := difflib.get_close_matches(name.lower(), known, 1):
        return f"did you mean {known[near[0]]}?"
    return f"a path goes in {key}.data_path, and the names are {', '.join(known.values())}"


def _is_file_name(name: str) -> bool:
    return name.lower().endswith((*FORMATS, *COMPRESSIONS, *SUFFIXES, ".xlsx"))


def _is_hub_name(name: str) -> bool:
    """Whether `name` has the form `owner/name` and does not look like a mistyped path."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not _is_file_name(name) and not Path(name).parent.is_dir()
    )
