"""Dequantises FP8, MXFP4 and bitsandbytes weights as they are read, and refuses every other quantised model.

Everything else sees a plain model, whose config says nothing of quantisation.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl.errors import UserError
from nemo_rl.models.tensor_files import StoredTensor

# ModelOpt, AutoGPTQ and AutoAWQ describe their format in a file of its own.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_READABLE = ("fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes", "modelopt FP8", "compressed-tensors float-quantized")
_ADVICE = "name the model's unquantised release, or dequantise it with the tool that made it"
# These serve only to quantise activations and the KV cache, which stay in full precision here.
_ACTIVATION_SCALE = re.compile(r"\.(input|activation|output|q|k|v|kv|prob)_scale(_ub)?$")
_PACKED_EXPERTS = re.compile(r"(.*\.experts\.(gate_up|down)_proj)_blocks")
_FOUR_BIT_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)")
_WRAPPERS = re.compile(r"^((language_)?model\.)+")
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
_PART_OF_A_WEIGHT = re.compile(
    r"(_scale_inv|weight_(global_)?scale(_2)?|pre_quant_scale|_zero_point|weight_packed|_proj_(blocks|scales?)"
    r"|\.(qweight|qzeros|scales|absmax|SCB))$"
)


def formats(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each quantisation format that a folder declares, by the format's name."""
    found = []
    for name in ("config.json", *SIDE_FILES):
        if (file := folder / name).is_file():
            try:
                values = dict(json.loads(file.read_bytes()))
            except (ValueError, TypeError) as error:
                raise UserError(f"{file} cannot be read ({error}); download or save the model again") from error
            found += list(_declared(values)) or [values] * (name != "config.json")
    return {_name(settings): settings for settings in found}


def _declared(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from [value] if key in _CONFIG_KEYS else _declared(value)


def _name(settings: dict[str, Any]) -> str:
    if algorithm := settings.get("quant_algo"):
        return f"modelopt {algorithm}"
    unnamed = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "an unnamed format"
    method = str(settings.get("quant_method") or unnamed)
    if method != "compressed-tensors":
        return method
    sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    rotated = bool(settings.get("transform_config"))
    return f"{method} {settings.get('format')}{', sparse' * sparse}{', rotated' * rotated}"


def require_readable(folder: Path, subject: str) -> None:
    """Raise if the folder declares a format that `dequantized` cannot read. The message starts with `subject`."""
    for name in formats(folder):
        if name not in _READABLE:
            raise UserError(
                f"{subject} is quantised ({name}), and only FP8, MXFP4 and bitsandbytes weights can be read; "
                f"{_ADVICE}. If its weights are in fact plain, remove quantization_config from config.json, and any "
                f"{SIDE_FILES[0]}"
            )


def left_out_of_nf4(folder: Path) -> list[str] | None:
    """Return the patterns of the modules that a folder in NF4 holds unquantised, or None if it is not in NF4.

    A name also matches inside a path, as it did before transformers 5, and whether or not a tower is built.
    """
    settings = formats(folder).get("bitsandbytes", {})
    if not (settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"):
        return None
    names = settings.get("llm_int8_skip_modules") or ()
    return [*names, *(rf"(.*\.)?{_WRAPPERS.sub('', name)}(\.|$)" for name in names)]


def forget(config: PreTrainedConfig) -> None:
    """Remove every mention of quantisation from a config and from those of its parts."""
    for key in _CONFIG_KEYS:
        if isinstance(vars(config).get(key), dict | None):
            vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            forget(part)


def dequantized(folder: Path, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replace each quantised tensor and its scales with the plain tensor that they stand for, and refuse the rest."""
    require_readable(folder, str(folder))
    tensors, declared = dict(stored), formats(folder)
    for key, tensor in stored.items() if declared else ():
        if _ACTIVATION_SCALE.search(key):
            del tensors[key]
        elif (packed := _PACKED_EXPERTS.fullmatch(key)) and (scales := stored.get(f"{packed[1]}_scales")):
            if "mxfp4" in declared and tensor.dtype == scales.dtype == "U8" and tensor.shape == (*scales.shape, 16):
                experts, outputs, groups = scales.shape
                del tensors[key], tensors[f"{packed[1]}_scales"]
                tensors[packed[1]] = StoredTensor(
                    (experts, 32 * groups, outputs), "BF16", partial(_from_mxfp4, tensor, scales)
                )
        elif "bitsandbytes" in declared and (four_bits := _FOUR_BIT_STATE.fullmatch(key)):
            parts = {name: tensors.pop(name) for name in stored if name.startswith(f"{four_bits[1]}.")}
            tensors[four_bits[1]] = _four_bit_weight(folder, four_bits[1], stored.get(four_bits[1]), parts, tensor)
        elif "bitsandbytes" in declared and tensor.dtype == "I8" and (name := f"{key[:-6]}SCB") in stored:
            if len(tensor.shape) == 2 and stored[name].shape == tensor.shape[:1]:
                tensors.pop(f"{key}_format", None)
                tensors[key] = StoredTensor(tensor.shape, "F32", partial(_from_int8, tensor, tensors.pop(name)))
        elif tensor.dtype.startswith(("F8_E4", "F8_E5")):
            names = [f"{key}_scale_inv", *[f"{key}_scale", f"{key[:-6]}scale"] * key.endswith(".weight")]
            if name := next(filter(stored.__contains__, names), None):
                scales = tensors.pop(name)
                if not (block := _block(tensor.shape, scales.shape, next(iter(declared.values())))):
                    raise UserError(
                        f"{folder}: the FP8 tensor {key} has the shape {list(tensor.shape)}, which its scales of the "
                        f"shape {list(scales.shape)} do not divide into blocks; {_ADVICE}"
                    )
                tensors[key] = StoredTensor(tensor.shape, "F32", partial(_from_fp8, tensor, scales, block))
    for key, tensor in tensors.items():
        narrow = not tensor.is_float and (tensor.dtype.startswith("F") or key.endswith(("weight", "_proj")))
        if narrow or _PART_OF_A_WEIGHT.search(key):
            cause = f"that is not the form of {' or '.join(declared)} that can be read here"
            cause = cause if declared else "config.json has no quantization_config that says how to read it"
            raise UserError(f"{folder}: {key} ({tensor.dtype}) belongs to a quantised weight, but {cause}; {_ADVICE}")
    return tensors


def _block(shape: tuple[int, ...], scales: tuple[int, ...], settings: dict[str, Any]) -> list[int] | None:
    """Return how many values share a scale along each dimension, or None if the scales do not fit the weight.

    A last block may be partial, and then only the config can tell the size of the others.
    """
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    given = [settings.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
    stated = [1] * len(shape) + next((size for size in given if isinstance(size, list)), [128, 128])
    if len(scales) != len(shape) and scales not in ((), (1,), shape[:1]):
        return None
    block = []
    for size, count, length in zip(shape, (*scales, *[1] * len(shape)), stated[-len(shape) :], strict=False):
        if count != -(-size // length) and size % count:
            return None
        block.append(length if count == -(-size // length) else size // count)
    return block


def _from_fp8(weight: StoredTensor, scales: StoredTensor, block: list[int]) -> Tensor:
    """Multiply each block by its scale. transformers' own function misreads a weight whose last block is partial."""
    factors = scales.read().float()
    if scales.dtype == "U8":  # E8M0, an exponent alone
        factors = torch.exp2(factors - 127)
    factors = factors.reshape(*scales.shape, *[1] * (len(block) - len(scales.shape)))
    for dim, (size, length) in enumerate(zip(weight.shape, block, strict=True)):
        if length < size:
            factors = factors.index_select(dim, torch.arange(size) // length)
    return weight.read().float().mul_(factors)


def _four_bit_weight(
    folder: Path, key: str, codes: StoredTensor | None, parts: dict[str, StoredTensor], state: StoredTensor
) -> StoredTensor:
    """Return the weight that bitsandbytes stores as `codes` and `parts`, of which `state` holds its settings."""
    try:
        settings = json.loads(state.read().numpy().tobytes())
        size, needed = math.prod(shape := tuple(settings["shape"])), ["absmax", "quant_map"]
        needed += ["nested_absmax", "nested_quant_map"] * ("nested_offset" in settings)
        scales, *_ = [parts[f"{key}.{name}"] for name in needed]
        whole = codes is not None and codes.numel * _STORAGE_BYTES[codes.dtype] * 2 >= size
        if not whole or scales.numel != -(-size // settings["blocksize"]):  # the kernel would read past their end
            raise ValueError("its codes or its scales do not fit its shape")
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder}: the 4-bit tensor {key} is incomplete ({error}); download or save the model again"
        ) from error
    return StoredTensor(shape, "F32", partial(_from_four_bits, codes, parts))


def _from_four_bits(codes: Any, parts: dict[str, StoredTensor]) -> Tensor:
    """Dequantise to fp32, which is exact. Packing those values in NF4 again thus gives the codes of the file."""
    from bitsandbytes.functional import QuantState, dequantize_4bit  # slow to import

    state = QuantState.from_dict({key: part.read() for key, part in parts.items()}, torch.device("cpu"))
    shape, state.dtype = tuple(state.shape or ()), torch.float32
    state.shape = torch.Size([math.prod(shape)])  # blocks run on from one row to the next
    return dequantize_4bit(codes.read().view(torch.uint8).flatten()[: -(-math.prod(shape) // 2)], state).view(shape)


def _from_int8(weight: StoredTensor, scales: StoredTensor) -> Tensor:
    return weight.read().float().mul_(scales.read()[:, None] / 127)


def _from_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> Tensor:
    return convert_moe_packed_tensors(blocks.read(), scales.read(), rows_per_chunk=1 << 20)
