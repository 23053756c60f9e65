"""Finds the files that a path stands for, and picks each one's reader."""

import glob
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from nemo_rl.data.readers import text, text_files
from nemo_rl.data.readers.csv_files import read_csv
from nemo_rl.data.readers.json_files import read_json
from nemo_rl.data.readers.rows import Rows
from nemo_rl.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json")
SPLITS = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)


def find_files(path: Path, splits: Sequence[str], *, strict: bool = False) -> list[Path]:
    """Return the files that a path, a glob or a folder stands for, or an empty list if there is no such path.

    A folder gives its files of the first of `splits` that it has. One that is not divided into splits is taken whole,
    unless `strict` says that the user named the split. Its files of plain text count only if it has no other data.
    """
    if not path.exists():
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        files = [match for match in matches if match.is_file()]
        return sorted([file for file in files if _is_data(file)] or files, key=_natural)
    if not path.is_dir():
        return [path]
    visible = sorted((file for file in path.rglob("*") if not _hidden(file.relative_to(path))), key=_natural)
    if not (files := list(filter(_is_data, visible))):
        files = [file for file in visible if _format(file) in text_files.SUFFIXES and file.is_file()]
        # One title with a word such as "training" does not divide a folder of documents into splits.
        if not strict and not all(any(_in_split(file.relative_to(path), own) for own in SPLITS) for file in files):
            return files
    if not files:
        raise UserError(f"{path} holds no data files ({', '.join(FORMATS + text_files.SUFFIXES)})")
    if (path / "state.json").is_file():  # One split, saved by `datasets`.
        return files
    for split in splits:
        if chosen := [file for file in files if _in_split(file.relative_to(path), split)]:
            return _one_copy(chosen, path)
    if strict or any(_in_split(file.relative_to(path), split) for file in files for split in SPLITS):
        names = ", ".join(str(file.relative_to(path)) for file in files[:6])
        raise UserError(f"{path} has no {' or '.join(splits)} split among {names}; set `split`, or name a file")
    return _one_copy(files, path)


def read_file(
    path: Path,
    *,
    encoding: str | None = None,
    headers: Collection[str] = (),
    sample_by: str | None = None,
    prose: bool = False,
) -> Rows:
    """Open a data file, choosing its reader by its content and, for text, its suffix.

    `headers` are column names, normalised by `fold`, by which the header of a CSV file is recognised. With
    `sample_by`, the file is plain text. With `prose`, so is a `.txt` file that holds no table.
    """
    name = str(path)
    try:
        file = text.decompressed(path)
        if text.peek(file, 6).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            from nemo_rl.data.readers.arrow_files import read_arrow

            return read_arrow(file, name)
        file = text.as_utf8(file, name, encoding)
        start = text.peek(file, 4096).lstrip()
        if b"\0" in start and _format(path) not in (".csv", ".tsv"):
            raise UserError(f"{name} is not text, Parquet or Arrow; save it as one of {', '.join(FORMATS)}")
        if _format(path) not in FORMATS and (
            sample_by or (prose and _format(path) in text_files.SUFFIXES and not text_files.holds_table(file, headers))
        ):
            return text_files.TextRows(file, name, sample_by or "document")
        if _format(path) not in (".csv", ".tsv") and (not start or start[:1] in b"{[" or "json" in _format(path)):
            return read_json(file, name)
        return read_csv(file, name, headers)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or error}") from error


def _format(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _is_data(path: Path) -> bool:
    cached = path.name.startswith("cache-") and path.suffix == ".arrow"  # `datasets` leaves these beside its data.
    return _format(path) in FORMATS and path.name not in METADATA and not cached and path.is_file()


def _hidden(path: Path) -> bool:
    return any(part.startswith((".", "__", "~$")) for part in path.parts)


def _natural(path: Path) -> list[str]:
    """A sort key that puts part-2 before part-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _in_split(path: Path, split: str) -> bool:
    wanted = SPLITS.get(split.lower())
    names = [name for name, meaning in SPLITS.items() if meaning == wanted] or [re.escape(split)]
    # OpenMathInstruct-2's train_1M is not part of its train, while train_1 is.
    return bool(re.search(rf"(?<![a-z0-9])({'|'.join(names)})(?![a-z]|_\d+[km]\b)", str(path), re.IGNORECASE))


def _one_copy(files: list[Path], folder: Path) -> list[Path]:
    """Refuses a folder with the same table in two formats, whose rows would count twice."""
    seen: dict[str, Path] = {}
    for file in files:
        stem = str(file)[: str(file).lower().rindex(_format(file))]
        if seen.setdefault(stem, file) != file:
            raise UserError(f"{folder} holds both {seen[stem].name} and {file.name}; name one, or give a glob")
    return files
