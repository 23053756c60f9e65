"""Reads and writes a Hugging Face model's weights one tensor at a time, so that no process holds them all.

Some models store their weights in another form than they run in, such as a tensor for each expert. transformers' own
conversion rules translate between the two.
"""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from nemo_rl.errors import UserError

_INDEX = "model.safetensors.index.json"


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Return the parameters and buffers that a saved model holds. A tied one appears once, under its first name."""
    names = model.state_dict().keys()
    return {name: tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if name in names}


def read_weights(folder: Path, model: Any, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield those tensors of the folder that have these `state_dict` names. `model` may be on the meta device."""
    return _converted(model, {key: partial(_read, file, key) for key, file in _stored(folder).items()}, names)


def as_loaded(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors from their stored names and form to those of `state_dict`. It is the inverse of `as_stored`."""
    return dict(_converted(model, {key: tensor.detach for key, tensor in tensors.items()}, model.state_dict().keys()))


def _converted(
    model: Any, readers: Mapping[str, Callable[[], Tensor]], names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys([*model.state_dict(), *names], True)
    pending: dict[str, WeightConverter] = {}
    for key, read in sorted(readers.items(), key=lambda item: dot_natural_key(item[0])):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if pattern is not None and name in known:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, read)  # pyright: ignore[reportArgumentType]
        elif name in names:
            yield name, read()
    for first, converter in pending.items():
        if first in names:
            for name, value in converter.convert(first, model=model, config=model.config).items():
                yield name, value[0] if isinstance(value, list) else value


def _stored(folder: Path) -> dict[str, Path]:
    """Map the name of each stored tensor to the file that holds it."""
    file = folder / _INDEX
    try:
        names = set(json.loads(file.read_text())["weight_map"].values()) if file.exists() else {"model.safetensors"}
        stored = {}
        for file in (folder / name for name in names):
            with safe_open(file, "pt") as opened:
                stored |= dict.fromkeys(opened.keys(), file)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{file} cannot be read ({error}); download or save the model again") from error
    return stored


def _read(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt") as opened:  # opened anew for each tensor, so that its pages leave memory with it
        return opened.get_tensor(key)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors to the names and form of the model's published files, which is what engines load."""
    stored = revert_weight_conversion(model, tensors)
    if model.config.model_type != "gemma3":
        return stored
    # transformers 5.18 drops this part of the tower's names when it reads them, and does not put it back.
    return {re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name): t for name, t in stored.items()}


def write_weights(folder: Path, model: Any, buckets: Iterable[dict[str, Tensor]]) -> None:
    """Write one file for each bucket, their index and the model's config. `model` may be on the meta device."""
    folder.mkdir(parents=True, exist_ok=True)
    files, size = {}, 0
    for number, bucket in enumerate(buckets, 1):
        stored = {key: value.contiguous().clone() for key, value in as_stored(model, bucket).items()}
        save_file(stored, folder / (file := f"model-{number:05d}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(stored, file)
        size += sum(value.nbytes for value in stored.values())
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=1))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
