"""Finds a row's images, places them in its messages and reads their files within the limits on size."""

import base64
import io
import math
import os
import unicodedata
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, ImageOps

from nemo_rl.data.formats.columns import ParsedRow
from nemo_rl.data.formats.messages import IMAGE, as_structure
from nemo_rl.data.readers.rows import MAX_ROW_BYTES, BadRow, show

TAG = "<image>"
"""The tag with which datasets mark an image's place in text."""
MAX_IMAGES, MAX_PIXELS = 256, 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def place_images(sample: ParsedRow, cell: Any, folders: list[Path], *, whole: bool) -> None:
    """Attach the image files to the messages of `sample`, in place, with an `IMAGE` marker in the text for each.

    `cell` is the row's image column, which supplies the images that the messages do not hold themselves. Relative paths
    are looked up in `folders`. If `whole` is false, only each file's header is checked, and its path stands for it.
    """
    listed = _listed(cell)
    for reply in sample.replies or [[]]:  # Each side of a pair is a conversation of its own.
        turns, waiting = [dict(turn) for turn in (*sample.context, *reply)], list(listed)
        asking = [turn for turn in turns if turn["role"] != "assistant"]
        if any("images" in turn for turn in turns if turn["role"] == "assistant"):
            raise BadRow("an assistant's message has an image, which the model cannot write; move it to the user's")
        if not any("images" in turn for turn in asking):
            if asking and not any(TAG in turn["content"] for turn in asking):
                first = next((turn for turn in asking if turn["role"] == "user"), asking[0])
                first["content"] = TAG * len(waiting) + first["content"]
            for turn in asking:
                turn |= {"content": turn["content"].replace(TAG, IMAGE), "images": [None] * turn["content"].count(TAG)}
        given = [image for turn in asking for image in turn.get("images", ())]
        if len(given) > MAX_IMAGES:
            raise BadRow(f"the row has {len(given):,} images, more than the limit of {MAX_IMAGES}")
        if (marked := sum(image is None for image in given)) != len(waiting):
            raise BadRow(f"the row lists {len(waiting)} image(s), but its text has a place for {marked}; give one each")
        for turn in asking:
            found = [waiting.pop(0) if image is None else image for image in turn.pop("images", ())]
            turn |= {"images": [_read(image, folders, whole) for image in found]} if found else {}
        context, reply[:] = turns[: len(sample.context)], turns[len(sample.context) :]
    sample.context = context  # pyright: ignore[reportPossiblyUnboundVariable]


def read_data_url(url: str) -> bytes:
    """Return the image file in a data URL. A path is refused, since a request must not name this machine's files."""
    if not url.startswith("data:"):
        raise BadRow(f"the image {show(url)} is not fetched; send it as a data URL")
    return _read(url, [], whole=True)


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = as_structure(cell, "images")
    cells = cell if isinstance(cell, list) else [cell]
    return [one for one in cells if not _blank(one)]


def _blank(cell: Any) -> bool:
    return (
        cell is None or (isinstance(cell, float) and math.isnan(cell)) or (isinstance(cell, str) and not cell.strip())
    )


def _read(image: Any, folders: list[Path], whole: bool) -> bytes:
    if isinstance(image, dict):  # as `datasets` stores one, or OpenAI's `image_url`
        image = image.get("bytes") or image.get("path") or image.get("url") or image
    name = f"the image {show(image)}" if not isinstance(image, bytes) else f"an image of {len(image):,} bytes"
    try:
        if isinstance(image, Image.Image):
            image.save(source := io.BytesIO(), "PNG")
        elif isinstance(image, bytes):
            source = io.BytesIO(image)
        elif isinstance(image, str) and image.lstrip().startswith("data:"):
            source = io.BytesIO(base64.b64decode(image.partition(";base64,")[2]))
        else:
            name = f"the image {(path := _find(image, folders))}"
            source = path.open("rb")
        with source, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if (size := source.seek(0, io.SEEK_END)) > MAX_ROW_BYTES:
                raise BadRow(f"{name} has {size:,} bytes, more than the limit of {MAX_ROW_BYTES >> 20} MiB; shrink it")
            picture = Image.open(source, formats=FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if not whole:
                return (
                    source.getvalue() if isinstance(source, io.BytesIO) else os.fsencode(os.path.abspath(source.name))
                )
            ImageOps.exif_transpose(picture)  # decodes all of it
            source.seek(0)
            return source.read()
    except Image.DecompressionBombError:
        raise BadRow(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{name} is damaged, or is none of {', '.join(FORMATS)}; replace it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # Pillow's decoders raise all of these.
        raise BadRow(f"{name} cannot be read ({error}); replace it") from error


def _find(name: Any, folders: list[Path]) -> Path:
    if not isinstance(name, str | Path):
        raise BadRow(f"an image must be a path, bytes or a data URL, but one is {show(name)}")
    name = str(name).strip()
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    elif "://" in name:
        raise BadRow(f"the image {show(name)} is on the web, and is not fetched; download it, and give its path")
    # Windows writes other slashes, and macOS other accents.
    forms = [name, *(unicodedata.normalize(kind, name.replace("\\", "/")) for kind in ("NFC", "NFD"))]
    # Not pathlib's `expanduser`, which raises for a name such as `~cat.png`.
    tried = [folder / os.path.expanduser(form) for form in forms for folder in folders]
    if found := next(filter(Path.is_file, tried), None):
        return found
    raise BadRow(f"the image {tried[0]} is missing; mend the path, or set the dataset's image_folder")


def decoded(file: bytes) -> Image.Image:
    """Decode an image file, and rotate it as its EXIF orientation says."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=FORMATS))
