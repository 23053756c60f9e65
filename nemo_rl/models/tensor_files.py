"""Lists, reads and hashes the safetensors or `.bin` files of a Hugging Face folder, and writes safetensors."""

import hashlib
import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import UserError, one_line

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
ENTRY_FILES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that hold or list a model's weights. As in transformers, the first that exists is used."""
_PROBES, _PROBE_BYTES = 64, 1 << 16
_DTYPE_NAMES = {
    getattr(torch, ours): theirs
    for ours, theirs in {
        "float64": "F64",
        "float32": "F32",
        "float16": "F16",
        "bfloat16": "BF16",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
        "int64": "I64",
        "int32": "I32",
        "int16": "I16",
        "int8": "I8",
        "uint8": "U8",
        "bool": "BOOL",
    }.items()
}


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


def weight_files(folder: Path) -> list[Path]:
    """Return the files from which a folder's weights are read, which is none if it has no weights."""
    entry = next((folder / name for name in ENTRY_FILES if (folder / name).exists()), None)
    if entry and entry.suffix == ".json":
        return [folder / name for name in shards_of(entry, "download or save the model again")]
    return [entry] if entry else []


def shards_of(index: Path, advice: str) -> list[str]:
    """Return the names of the files that an index lists. `advice` ends the message if it cannot be read."""
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} cannot be read ({error}); {advice}") from error


def model_digest(folder: Path) -> str:
    """Hash the weights files in `folder`, to identify a model wherever it is stored."""
    read = weight_files(folder)
    # Stored digests cover every safetensors file but these, which are not read and which another program may add.
    extras = ("consolidated", "adapter")
    beside = [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith(extras)]
    return files_digest(filter(Path.is_file, beside if {*read} <= {*beside} else read))


def files_digest(paths: Iterable[Path]) -> str:
    """Hash about 4 MiB spread over each file."""
    digest = hashlib.sha256()
    for path in paths:
        if path.suffix != ".safetensors" and zipfile.is_zipfile(path):  # it lists a checksum of every tensor
            with zipfile.ZipFile(path) as archive:
                digest.update(repr([entry.CRC for entry in archive.infolist()]).encode())
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                file.seek(offset)
                digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read the headers of a folder's files."""
    return {key: own for file in weight_files(folder) or [folder / SINGLE_FILE] for key, own in list_file(file).items()}


def list_file(file: Path) -> dict[str, StoredTensor]:
    try:
        return _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickled(file)
    except pickle.UnpicklingError:  # torch's message advises running what is in the file
        raise UserError(
            f"{file} is damaged, or holds more than tensors and so could run code if it were read; "
            "download it again, or save the model as safetensors"
        ) from None
    except (OSError, SafetensorError, RuntimeError, EOFError, LookupError, ValueError) as error:
        cause = one_line(str(error), 160) or type(error).__name__
        raise UserError(f"{file} cannot be read ({cause}); download or save the model again") from error


def _list_safetensors(file: Path) -> dict[str, StoredTensor]:
    with safe_open(file, "pt") as opened:
        parts = {key: opened.get_slice(key) for key in opened.offset_keys()}
        return {k: StoredTensor(tuple(p.get_shape()), p.get_dtype(), partial(_read, file, k)) for k, p in parts.items()}


def _list_pickled(file: Path) -> dict[str, StoredTensor]:
    """List a file of `torch.save`. One in the format of before torch 1.6 cannot be mapped, and is held in memory."""
    mapped = zipfile.is_zipfile(file)
    state = torch.load(file, map_location="meta" if mapped else "cpu", weights_only=True)
    if not isinstance(state, dict):
        raise ValueError("it holds no state dict")
    return {
        key: StoredTensor(
            tuple(tensor.shape),
            _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)),
            partial(_mapped, file, tensor) if mapped else tensor.detach().clone,
        )
        for key, tensor in state.items()
        if isinstance(tensor, Tensor)
    }


def _mapped(file: Path, meta: Any) -> Tensor:
    """Map the file anew for one tensor, so that its pages leave memory with it. `torch.load` has noted where it is."""
    start, size = meta.untyped_storage()._checkpoint_offset, meta.untyped_storage().nbytes()
    storage: Any = torch.UntypedStorage.from_file(str(file), False, start + size)[start:]
    return torch.empty(0, dtype=meta.dtype).set_(storage, meta.storage_offset(), meta.shape, meta.stride())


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


def save_in_fp32(tensors: Mapping[str, Tensor], file: Path) -> int:
    """Write a safetensors file with every floating-point tensor in fp32, and return the size of its tensors.

    It widens a piece at a time. safetensors would need each tensor whole, and an embedding in fp32 can be larger than
    all of a base in NF4.
    """
    dtypes = {key: torch.float32 if value.is_floating_point() else value.dtype for key, value in tensors.items()}
    keys = sorted(tensors, key=lambda key: -dtypes[key].itemsize)  # so that each is aligned
    header, end = {}, 0
    for key in keys:
        span = end, (end := end + tensors[key].numel() * dtypes[key].itemsize)
        header[key] = {"dtype": _DTYPE_NAMES[dtypes[key]], "shape": tensors[key].shape, "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for piece in tensors[key].detach().contiguous().view(-1).split(1 << 20):
                opened.write(piece.to(dtypes[key]).numpy().data)
    return end
