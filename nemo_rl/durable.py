"""Writes and removes files atomically, so that after a crash they are either complete or absent, and locks folders."""

import fcntl
import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import IO, TypedDict

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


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


def write_text(file: Path, text: str) -> None:
    """Write a file atomically."""
    (partial := file.with_name(f".tmp_{file.name}")).write_text(text, encoding="utf-8")
    publish(partial, file)


def lock(folder: Path, name: str, user: str) -> IO[str]:
    """Lock a folder until the returned file is closed or the process dies, or refuse one that is locked already.

    Messages call the folder `name`, and whatever holds it a `user`, such as "run".
    """
    file = (folder / ".lock").open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"{name} is in use by another {user}; wait for it, or choose another folder") from None
    except OSError as error:
        logger.warning(
            "%s cannot be locked (%s), so a second %s there would not be noticed", name, error.strerror, user
        )
    return file


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash cannot leave half of it under its usual name."""
    doomed = folder.with_name(f"tmp_old_{folder.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
