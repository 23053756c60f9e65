"""Writes a trained model as a Hugging Face folder that has every tensor of its base model, under the base's keys.

A base may hold tensors that were never built, such as a vision tower in text-only training or multi-token prediction
(MTP) layers. They are copied from its files.
"""

import copy
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, count, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from nemo_rl.errors import UserError
from nemo_rl.kernels.cpu import release_memory
from nemo_rl.models import files, mtp, quirks
from nemo_rl.models.download import PROCESSOR_FILES
from nemo_rl.models.loading import decoder_layers
from nemo_rl.models.tensor_files import INDEX, StoredTensor, save_in_fp32, save_tensors

logger = logging.getLogger(__name__)

_VALUES_PER_FILE = 1 << 26


def write_model(
    folder: Path,
    model: Any,
    config: PreTrainedConfig,
    buckets: Iterable[dict[str, Tensor]],
    find_base: Callable[[], Path],
    dtype: torch.dtype | None = None,
) -> None:
    """Write one file for each bucket of trained tensors, then the base's other tensors, the index and the config.

    `model` was built from `config`, and may be on the meta device. If the base cannot be found or read, the trained
    tensors are still written, with a warning. Without `dtype`, they are fp32 and the others keep the base's dtypes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stored = files.open_weights(base := find_base())
    except UserError as error:
        logger.warning(
            "The export has only the model that was built for training. If its base has more, such as a vision tower "
            "or MTP layers, that is left out, because the base cannot be read: %s",
            error,
        )
        stored, untrained = files.as_stored(model, files.stored_tensors(model)), ()
        config = model.config
    else:
        untrained = _untrained(model, config, base, stored)
        copy_processor_files(base, folder)
    index, size = {}, 0
    shapes = {key: tuple(tensor.shape) for key, tensor in stored.items()}
    keep = model._keep_in_fp32_modules_strict or ()  # transformers loads these in fp32 whatever the model's dtype
    wide = dtype in (None, torch.float32)
    built = _under_keys(model, shapes, buckets if wide else map(partial(in_dtype, dtype=dtype, in_fp32=keep), buckets))
    numbers, copied = count(1), map(partial(in_dtype, dtype=dtype), untrained)
    for save, own in ((save_in_fp32 if wide else _save_unshared, built), (_save_unshared, copied)):
        for bucket in filter(None, own):
            release_memory()  # the base's mapped files cannot reuse what training has freed
            size += save(bucket, folder / (file := f"model-{next(numbers):05d}.safetensors"))
            index |= dict.fromkeys(bucket, file)
            bucket.clear()  # or it would stay in memory while the next is made
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=1))
    _exported_config(model, config, dtype or torch.float32).save_pretrained(folder)


def in_dtype(
    tensors: Mapping[str, Tensor], dtype: torch.dtype | None, in_fp32: Iterable[str] = ()
) -> dict[str, Tensor]:
    """Cast the floating-point tensors, if there is a `dtype`. Those whose names match one of `in_fp32` become fp32."""
    cast = dict(tensors)
    for name, value in tensors.items():
        if dtype and value.is_floating_point():
            cast[name] = value.to(torch.float32 if any(re.search(part, name) for part in in_fp32) else dtype)
            if dtype == torch.float16 and not torch.equal(cast[name].isinf(), value.isinf()):
                raise UserError(f"{name} has values that are too large for float16; export in bfloat16 or float32")
    return cast


def _save_unshared(tensors: Mapping[str, Tensor], file: Path) -> int:
    """Save tensors and return their size. Those that are strided or share memory are copied, as safetensors needs."""
    first = {value.untyped_storage().data_ptr(): key for key, value in tensors.items()}.values()
    plain = {key for key in first if tensors[key].is_contiguous()}
    own = {k: v if k in plain else v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    save_tensors(own, file)
    return sum(value.nbytes for value in own.values())


def copy_processor_files(base: Path, folder: Path) -> None:
    """Copy those settings of the base's image, video and audio processors that `folder` does not have yet."""
    for name in PROCESSOR_FILES:
        if (base / name).exists() and not (folder / name).exists():
            shutil.copyfile(base / name, folder / name)


def _under_keys(
    model: Any, shapes: Mapping[str, tuple[int, ...]], buckets: Iterable[dict[str, Tensor]]
) -> Iterator[dict[str, Tensor]]:
    """Give each bucket's tensors the keys and the form that they have in a folder whose tensors have these shapes."""
    first, pending = files.first_names(model), files.sources(model, shapes)
    in_folder = {name for source in pending for name in source.names}
    held: dict[str, Tensor] = {}
    copies = mtp.copies(model, shapes)
    for bucket in buckets:
        held |= bucket
        stored = files.as_stored(model, {name: value for name, value in bucket.items() if name not in in_folder})
        stored |= {key: bucket[name] for key, name in copies.items() if name in bucket}
        waiting = []
        for source in pending:
            if all(first[name] in held for name in source.names):
                stored |= _reverted(model, source, {name: held[first[name]] for name in source.names}, shapes)
            else:
                waiting.append(source)
        pending = waiting  # a stored tensor may join several of the model's, which need not share a bucket
        held = {first[name]: held[first[name]] for source in pending for name in source.names if first[name] in held}
        del bucket
        yield stored


def _reverted(
    model: Any, source: files.KeyGroup, values: dict[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """Turn the model's tensors back into those of `source`."""
    if source.converter is None:
        return dict.fromkeys(source.keys, values[source.names[0]])
    stored = files.as_stored(model, values, [shapes[key] for key in source.keys])
    ours = {key: pattern for found in files.sources(model, stored) for key, pattern in found.keys.items()}
    if list(ours.values()) != list(source.keys.values()):
        return stored  # the family has two stored forms, and transformers writes only the other
    return {theirs: stored[key] for key, theirs in zip(ours, source.keys, strict=True)}


def _untrained(
    model: Any, whole: PreTrainedConfig, base: Path, stored: Mapping[str, StoredTensor]
) -> Iterator[dict[str, Tensor]]:
    """Yield the base's tensors that the model lacks, in buckets, except those of layers that an override has cut."""
    copies = mtp.copies(model, stored)
    if not (keys := [key for key in files.unused_keys(model, stored) if key not in copies]):
        return
    configs = model.config, type(whole).from_pretrained(base)
    if cut := range(*(quirks.setting(config, "num_hidden_layers") or 0 for config in configs)):
        layers = next(name for name, module in model.named_modules() if module is decoder_layers(model))
        last = next(s for s in files.sources(model, stored) if s.names[0].startswith(f"{layers}.{cut.start - 1}."))
        prefix = re.split(r"\.\d+\.", next(iter(last.keys)))[0]
        keys = [key for key in keys if not key.startswith(tuple(f"{prefix}.{index}." for index in cut))]
    ends = accumulate(stored[key].numel for key in keys)
    for _, group in groupby(zip(keys, ends, strict=True), lambda item: item[1] // _VALUES_PER_FILE):
        yield {key: stored[key].read() for key, _ in group}


def _exported_config(model: Any, whole: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedConfig:
    """Return the model's config, inside that of the whole model if only its language model was built."""
    own = copy.deepcopy(model.config)
    own.dtype = dtype
    for part in filter(None, (getattr(own, name, None) for name in own.sub_configs)):
        part.dtype = dtype
    if own.model_type == whole.model_type:
        own.architectures = [type(model).__name__]
        return own
    whole = copy.deepcopy(whole)
    whole.update({"text_config": own, "dtype": own.dtype, "tie_word_embeddings": quirks.is_tied(own)})
    if name := MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(whole.model_type):
        whole.architectures = [name]
    return whole
