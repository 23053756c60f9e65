"""Files that survive a crash whole or not at all."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TypedDict


class Fingerprint(TypedDict):
    size: int
    sha256: str


def fingerprint(path: Path) -> Fingerprint:
    with path.open("rb") as file:
        return {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """Make a finished file or folder durable, and only then give it its name. An older one of that name goes."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    if final.is_dir():
        remove(final)
    partial.replace(final)
    sync(final.parent)


def remove(folder: Path) -> None:
    """Rename first, so that a crash cannot leave half a folder under a name that promises a whole one."""
    doomed = folder.with_name(f"tmp_old_{folder.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
