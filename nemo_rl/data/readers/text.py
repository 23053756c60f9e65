"""Turns a file's bytes, compressed or not and in any Unicode encoding, into UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from nemo_rl.errors import UserError

CHUNK = 4 * 2**20


def read_text(name: str, key: str) -> str:
    """Read a small text file in any Unicode encoding. Errors name `key`, the recipe's key that gave the file."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{key}={name}: there is no file {path.absolute()}")
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"{key}={name} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from error


def decompressed(path: Path) -> IO[bytes]:
    """Open a file for random access. A compressed one is first decompressed into a temporary file."""
    file = path.open("rb")
    start = peek(file, 6)
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
    if opener is None:
        return file
    copy = temporary()
    try:
        with file, opener(file) as stream:
            shutil.copyfileobj(stream, copy, CHUNK)
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be decompressed: {error}") from error
    copy.seek(0)
    return copy


def as_utf8(file: IO[bytes], name: str, encoding: str | None) -> IO[bytes]:
    """Return `file`, or a temporary copy converted to UTF-8, positioned after any byte-order mark."""
    start = peek(file, 4)
    found = json.detect_encoding(start)
    encoding = encoding if encoding and found == "utf-8" else found
    if encoding in ("utf-8", "utf-8-sig"):
        file.seek(3 if start.startswith(codecs.BOM_UTF8) else 0)
        return file
    copy = temporary()
    try:
        with io.TextIOWrapper(file, encoding, newline="") as text:
            while chunk := text.read(CHUNK):
                copy.write(chunk.encode())
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{name} cannot be read as {encoding}: {error}") from error
    copy.seek(0)
    return copy


def not_utf8(file: IO[bytes], name: str) -> UserError:
    """Build the error for a file that is not valid UTF-8, which names the first bad line."""
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        while chunk := file.read(CHUNK):
            line += decoder.decode(chunk).count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
    return UserError(f"{name}:{line}: {NOT_UTF8}")


NOT_UTF8 = "this is not UTF-8 text; save the file as UTF-8, or set the dataset's `encoding` (Windows uses cp1252)"


def peek(file: IO[bytes], size: int) -> bytes:
    """Read `size` bytes without moving the file's position."""
    position = file.tell()
    start = file.read(size)
    file.seek(position)
    return start


def temporary() -> IO[bytes]:
    """Open a temporary file that has no name, so that even a killed run leaves nothing behind."""
    return tempfile.TemporaryFile()


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise UserError(f"{file.name} is an office document; save it as CSV in UTF-8")
    if len(names) != 1:
        raise UserError(f"{file.name} holds {len(names)} files; unpack it and give the folder")
    return archive.open(names[0])


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"PK\x03\x04": _open_zip,
}
