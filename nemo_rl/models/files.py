"""Reads a Hugging Face model's weights one tensor at a time, so that no process holds them all.

Some models store their weights under other names or in another form than they run in, such as a tensor for each expert.
transformers' own conversion rules translate between the two. Here a *name* is that of the model's `state_dict`, and a
*key* is that of a stored tensor.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from nemo_rl.models.quantization import dequantized
from nemo_rl.models.tensor_files import StoredTensor, list_tensors

# A language model's head and a reward model's. A model that has one of them has no use for the other.
_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out|score)\.")


@dataclass(frozen=True)
class KeyGroup:
    """The stored tensors from which the model's tensors `names` are made.

    `keys` has the pattern by which `converter` takes each of them. With no converter, each is that tensor as it is.
    """

    names: list[str]
    converter: WeightConverter | None
    keys: dict[str, str] = field(default_factory=dict)


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Return the parameters and buffers that a saved model holds. A tied one appears once, under its first name."""
    names = model.state_dict().keys()
    return {name: tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if name in names}


def first_names(model: Any) -> dict[str, str]:
    """Map each `state_dict` name to that under which `stored_tensors` lists its tensor."""
    by_tensor = {id(tensor): name for name, tensor in stored_tensors(model).items()}
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    return {name: by_tensor.get(id(tensor), name) for name, tensor in tensors.items()}


def open_weights(folder: Path) -> dict[str, StoredTensor]:
    """List a folder's tensors by key, with quantised ones as the plain tensors that they stand for."""
    return dequantized(folder, list_tensors(folder))


def read_weights(
    stored: Mapping[str, StoredTensor], model: Any, names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield those of the stored tensors that have these `state_dict` names. `model` may be on the meta device."""
    return convert(model, {key: tensor.read for key, tensor in stored.items()}, names)


def as_loaded(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors from their stored names and form to those of `state_dict`. It is the inverse of `as_stored`."""
    return dict(convert(model, {key: tensor.detach for key, tensor in tensors.items()}, model.state_dict().keys()))


def sources(model: Any, keys: Iterable[str], also: Iterable[str] = ()) -> list[KeyGroup]:
    """Group the keys by the tensor that they make up, leaving out those that neither the model nor `also` names."""
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys([*model.state_dict(), *also], True)
    found: dict[tuple[str, bool], KeyGroup] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name in known:
            converter = by_pattern[pattern] if pattern else None
            first, *others = converter.target_patterns if converter else [name]  # as when q, k and v are stored fused
            names = [name, *filter(known.__contains__, (name.replace(first, other) for other in others))]
            found.setdefault((name, not converter), KeyGroup(names, converter)).keys[key] = pattern or ""
    return list(found.values())


def convert(
    model: Any, readers: Mapping[str, Callable[[], Tensor]], names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors that have these names, calling only those of the readers, by key, that they need."""
    for source in sources(model, readers, names):
        if not any(name in names for name in source.names):
            continue
        first, converter = source.names[0], copy.deepcopy(source.converter)
        if converter is None:
            yield from ((first, readers[key]()) for key in source.keys)
            continue
        for key, pattern in source.keys.items():
            converter.add_tensor(first, key, pattern, readers[key])  # pyright: ignore[reportArgumentType]
        for name, value in converter.convert(first, model=model, config=model.config).items():
            if name in names:
                yield name, value[0] if isinstance(value, list) else value


def unused_keys(model: Any, keys: Collection[str]) -> list[str]:
    """Return the keys that the model does not read, other than those of a head that it has replaced."""
    used = {key for source in sources(model, keys) for key in source.keys}
    return [key for key in keys if key not in used and not _HEAD.match(key)]


def as_stored(model: Any, tensors: dict[str, Tensor], shapes: Collection[tuple[int, ...]] = ()) -> dict[str, Tensor]:
    """Convert tensors to the names and form of the model's published files, which is what engines load.

    `shapes` are those that one folder has for them, in case it differs from the published files.
    """
    stored = revert_weight_conversion(model, tensors)
    if model.config.model_type == "qwen3_vl_moe":
        # transformers transposes experts that it reads in another shape than the model's, and never transposes back.
        return {key: t.mT if ".mlp.experts." in key and t.shape not in shapes else t for key, t in stored.items()}
    if model.config.model_type == "gemma3":
        # transformers 5.18 drops this part of the tower's names when it reads them, and does not put it back.
        return {re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", key): t for key, t in stored.items()}
    return stored
