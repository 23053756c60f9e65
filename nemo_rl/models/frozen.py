"""Stores the frozen weights under a LoRA adapter in the precision that `lora_cfg.base_precision` names.

The large weights are those of linear layers, embeddings and experts. They keep their names, and are converted to the
compute precision whenever they are used. The few others, such as norms, are stored as they are computed with.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.kernels import nf4
from nemo_rl.models import quantization
from nemo_rl.models.derived_weights import derive_weight
from nemo_rl.models.loading import folder_of


@dataclass(frozen=True)
class BaseStorage:
    """How a model's frozen weights are stored.

    Attributes:
        compute: the dtype that the model computes in.
        plain: the dtype of the large weights that are not in NF4.
        in_nf4: whether linear layers and experts are in NF4. The head and the embeddings never are.
        skipped: transformers' patterns for the modules that are left out of NF4 even so.
        prequantized: whether the model's files are in NF4 already.
    """

    compute: torch.dtype
    plain: torch.dtype
    in_nf4: bool = False
    skipped: tuple[str, ...] = ()
    prequantized: bool = False

    @classmethod
    def of(cls, policy: PolicyConfig, config: PreTrainedConfig, compute: torch.dtype) -> Self:
        """Return what the recipe asks for. By default, files in NF4 stay so, and others follow `compute`."""
        precision, skipped = policy.parallelism.lora_cfg.base_precision, quantization.left_out_of_nf4(folder_of(config))
        if precision is None and skipped is not None and policy.on_automodel and not policy.dequantize_base_checkpoint:
            precision, skipped = "nf4", [*skipped, "experts"]  # transformers does not quantise stacks of experts
        if precision != "nf4":
            return cls(compute, getattr(torch, precision) if precision else compute)
        plain = torch.bfloat16 if config.dtype == torch.bfloat16 else compute
        return cls(compute, plain, True, tuple(skipped or ()), skipped is not None)

    def apply(self, model: Any) -> dict[str, torch.Size]:
        """Give the frozen parameters their stored form, without values, and let the modules compute from that form.

        Returns the true shape of each parameter that is now packed in NF4, by name.
        """
        users: dict[nn.Parameter, list[tuple[str, nn.Module, str]]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.requires_grad and parameter.is_floating_point():
                    users[parameter].append((path, module, name))
        head, packed = model.get_output_embeddings(), {}
        stacks: dict[nn.Module, dict[str, torch.Size]] = defaultdict(dict)
        for parameter, uses in users.items():
            shape, dtype = parameter.shape, self.compute
            if all(_is_large(*use) and not _is_read_from_outside(model, use[0], use[2]) for use in uses):
                dtype = self.plain
                if nf4.fits(shape) and all(own is not head and self._packs(path, own) for path, own, _ in uses):
                    dtype, packed[f"{uses[0][0]}.{uses[0][2]}"] = torch.uint8, shape
            parameter.data = parameter.new_empty(
                nf4.packed_shape(shape) if dtype == torch.uint8 else shape, dtype=dtype
            )
            for _, module, name in uses if dtype != self.compute else ():  # a linear layer converts its own weight
                if isinstance(module, nn.Embedding):
                    module.forward = MethodType(partial(_embed, self.compute), module)
                elif len(shape) == 3:
                    stacks[module][name] = shape
        for module, shapes in stacks.items():
            for name, shape in shapes.items():
                derive_weight(module, name, partial(_decoded, name, shape, self.compute))
        return packed

    def _packs(self, path: str, module: nn.Module) -> bool:
        return self.in_nf4 and not isinstance(module, nn.Embedding) and should_convert_module(path, [*self.skipped])

    def encode(self, value: Tensor, parameter: Tensor, device: torch.device) -> Tensor:
        """Return the full `value` of a frozen parameter in the form that is copied into it. `device` does the work."""
        if parameter.dtype == torch.uint8:
            return nf4.quantize(value.to(device, value.dtype if self.prequantized else self.plain))
        return value.to(self.plain) if parameter.is_floating_point() and parameter.dtype != self.plain else value


def unquantised_layers(model: Any) -> Iterator[str]:
    """Yield the names of the linear layers that have to stay out of NF4, other than the head."""
    for path, module in model.named_modules():
        is_layer = isinstance(module, nn.Linear) and module is not model.get_output_embeddings()
        if is_layer and (not _is_large(path, module, "weight") or _is_read_from_outside(model, path, "weight")):
            yield path


def _is_large(path: str, module: nn.Module, name: str) -> bool:
    """Whether a parameter is the weight of a linear layer, a table of embeddings or a stack of experts."""
    if type(module) in (nn.Linear, nn.Embedding) or type(module).__name__.endswith("ScaledWordEmbedding"):
        return name == "weight"
    return path.endswith(".experts") and module.get_parameter(name).ndim == 3


def _is_read_from_outside(model: nn.Module, path: str, name: str) -> bool:
    """Whether a family uses a parameter or its dtype without calling its module, as Mamba does with `dt_proj`."""
    parts = path.split(".")
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
    return any(f"{parts[-1]}.{name}" in _attributes_read(type(module)) for module in around)


@cache
def _attributes_read(kind: type) -> set[str]:
    """Return each `module.attribute` that a family's class mentions once it is built, other than for its device."""
    classes = (own for own in kind.__mro__ if own.__module__ == kind.__module__ and own.__module__[:6] != "torch.")
    methods = (
        getattr(value, "fget", value) for own in classes for name, value in vars(own).items() if "init" not in name
    )
    source = "".join(inspect.getsource(method) for method in methods if inspect.isfunction(method))
    return set(re.findall(r"\b(?=(\w+\.\w+)\b(?!\.device))", source))


def _embed(dtype: torch.dtype, module: Any, ids: Tensor) -> Tensor:
    """Convert only the rows that are looked up. Gemma's scale is applied after that, in the compute precision."""
    rows, scale = nn.functional.embedding(ids, module.weight).to(dtype), getattr(module, "embed_scale", None)
    return rows if scale is None else rows * (scale.to(dtype) if isinstance(scale, Tensor) else scale)


def _decoded(name: str, shape: torch.Size, dtype: torch.dtype, parameters: Mapping[str, Tensor]) -> Tensor:
    return decode(parameters[name], shape, dtype)


def decode(stored: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the values of a frozen weight whose matrices have the last two sizes of `shape`."""
    return nf4.dequantize(stored, shape[-2:], dtype) if stored.dtype == torch.uint8 else stored.to(dtype)
