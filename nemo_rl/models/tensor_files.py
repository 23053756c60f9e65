"""Lists, reads and writes the safetensors files of a Hugging Face folder."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import UserError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. `dtype` is safetensors' name for it, such as `BF16` or `F8_E4M3`."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]

    @property
    def is_float(self) -> bool:
        """Whether it holds floating-point numbers of at least 16 bits."""
        return self.dtype in ("F16", "BF16", "F32", "F64")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read the headers of a folder's files. As in transformers, a single file takes precedence over an index."""
    file = folder / INDEX
    try:
        sharded = file.exists() and not (folder / SINGLE_FILE).exists()
        names = set(json.loads(file.read_text())["weight_map"].values()) if sharded else {SINGLE_FILE}
        tensors = {}
        for file in (folder / name for name in sorted(names)):
            with safe_open(file, "pt") as opened:
                for key in opened.offset_keys():
                    part = opened.get_slice(key)
                    tensors[key] = StoredTensor(tuple(part.get_shape()), part.get_dtype(), partial(_read, file, key))
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{file} cannot be read ({error}); download or save the model again") from error
    return tensors


def _read(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt") as opened:  # opened anew for each tensor, so that its pages leave memory with it
        return opened.get_tensor(key)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Write a safetensors file with the permissions of any other new file. safetensors alone would make it private."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"})
    if file.stat().st_mode != mode:  # a file system with fixed modes may refuse the call
        file.chmod(mode)
