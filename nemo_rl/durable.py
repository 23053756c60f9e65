"""Writes and removes files atomically, so that after a crash they are either complete or absent."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TypedDict


class Fingerprint(TypedDict):
    """A file's size and hash, by which a damaged copy is detected."""

    size: int
    sha256: str


def fingerprint(path: Path) -> Fingerprint:
    with path.open("rb") as file:
        return {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """Flush the finished file or folder `partial` to the disk, then rename it to `final`, replacing an older one."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    if final.is_dir():
        remove(final)
    partial.replace(final)
    sync(final.parent)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash cannot leave half of it under its usual name."""
    doomed = folder.with_name(f"tmp_old_{folder.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
