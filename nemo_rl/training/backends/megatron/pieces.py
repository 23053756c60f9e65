# pyright: reportMissingImports=false
"""Maps each Hugging Face tensor to the parts of a rank's Megatron parameters that hold it, by the bridge's rules.

Import, refit, export, gradients and optimizer state all go through this one table, in both directions. The bridge's
own conversion takes only a model's weights, and needs every pipeline stage at once.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.bridge.models.conversion.param_mapping import GatedMLPMapping, QKVMapping, merge_qkv_biases
from torch import Tensor, nn

from nemo_rl.training.backends.megatron.mesh import MegatronMesh, is_spread_expert

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_TRANSPOSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj(_bias)?")  # gpt-oss's
# Experts are modules of their own, or with grouped products, numbered weights of one module.
_LOCAL_EXPERT = re.compile(r"(?<=\.local_experts\.)\d+|(?<=\.experts\.linear_fc[12]\.weight)\d+|(?<=fc[12]\.bias)\d+")
_MTP_LAYER = re.compile(r"^mtp_layers\.(\d+)\.(block\.(?:layers\.(\d+)\.)?)?")


@dataclass(frozen=True)
class Piece:
    """The part of a Megatron parameter that holds part of a Hugging Face tensor.

    Along `dim`, the indices `here` of the parameter hold the indices `there` of the full tensor, or of its slice for
    one `expert`, which may be `transposed`. Where TP ranks or pipeline stages replicate a piece, only one copy is
    `counted` in gathers and norms.
    """

    parameter: nn.Parameter
    dim: int
    here: Tensor
    there: Tensor
    counted: bool
    expert: int | None = None
    transposed: bool = False

    @classmethod
    def entire(cls, parameter: nn.Parameter, mesh: MegatronMesh, expert: int | None = None) -> "Piece":
        rows = torch.arange(len(parameter), device=parameter.device)
        return cls(parameter, 0, rows, rows, is_spread_expert(parameter) or mesh.groups.tp.rank() == 0, expert)

    def take(self, whole: Tensor, local: Tensor) -> None:
        """Copy this piece from the full tensor into `local`, which has the parameter's shape."""
        part = self._part(whole).to(local.device)
        local.index_copy_(self.dim, self.here, part.index_select(self.dim, self.there).to(local.dtype))

    def give(self, local: Tensor, whole: Tensor) -> None:
        """Copy this piece from `local`, which has the parameter's shape, into the full tensor."""
        self._part(whole).index_copy_(self.dim, self.there, local.index_select(self.dim, self.here).to(whole.dtype))

    def _part(self, whole: Tensor) -> Tensor:
        part = whole if self.expert is None else whole[self.expert]
        return part.t() if self.transposed else part


def find_pieces(model: Any, registry: Any, shapes: Mapping[str, Tensor], mesh: MegatronMesh) -> dict[str, list[Piece]]:
    """List the pieces of this stage's tensors by Hugging Face name. `shapes` has the whole model's tensors."""
    pieces: dict[str, list[Piece]] = {}
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(".expert_bias")]
    for local_name, parameter in [*model.named_parameters(), *biases]:
        if local_name == "output_layer.weight":  # the bridge knows neither a scalar head nor a tied one's second copy
            found = _plain("score.weight" if "score.weight" in shapes else "lm_head.weight", parameter, shapes, mesh)
        else:
            mapping = registry.megatron_to_hf_lookup(_global_name(local_name, model, mesh))
            found = _mapped(mapping, parameter, shapes, mesh, model.config)
        for name, piece in found:
            pieces.setdefault(name, []).append(piece)
    return {name: pieces[name] for name in shapes if name in pieces}


def _global_name(name: str, model: Any, mesh: MegatronMesh) -> str:
    """Convert a parameter's name to the whole model's numbering. Each rank numbers its layers and experts from 0."""
    layers, experts = model.decoder.layers, mesh.groups.ep
    first_expert = (model.config.num_moe_experts or 0) // experts.size() * experts.rank()
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda found: str(layers[int(found[0])].layer_number - 1), name)
    if found := _MTP_LAYER.match(name):  # its inputs are stored with its block's first layer, its norm with the last
        places = list(model.mtp_layers[int(found[1])].places.values())
        name = f"{places[int(found[3] or -1) if found[2] else 0]}.{name[found.end() :]}"
    return _LOCAL_EXPERT.sub(lambda found: str(first_expert + int(found[0])), name)


def _mapped(
    mapping: Any, parameter: nn.Parameter, shapes: Mapping[str, Tensor], mesh: MegatronMesh, config: Any
) -> Iterator[tuple[str, Piece]]:
    names, tp = mapping.hf_param, mesh.groups.tp
    gated = isinstance(mapping, GatedMLPMapping)
    if isinstance(mapping, QKVMapping):
        sizes = {names[part]: len(shapes[names[part]]) for part in "qkv"}
        order = merge_qkv_biases(config, *torch.arange(sum(sizes.values())).split(list(sizes.values())))
        yield from _parted(parameter, 0, order.chunk(tp.size())[tp.rank()], sizes)
    elif expert := _EXPERT.fullmatch(names["gate"] if gated else names):  # transformers stacks them in memory
        yield f"{expert[1]}.{'gate_up' if gated else expert[3]}_proj", Piece.entire(parameter, mesh, int(expert[2]))
    elif gated:
        sizes = {names[part]: len(shapes[names[part]]) for part in ("gate", "up")}
        order = torch.arange(sum(sizes.values())).view(2, tp.size(), -1)
        yield from _parted(parameter, 0, order[:, tp.rank()].flatten(), sizes)
    elif stack := _TRANSPOSED_EXPERTS.fullmatch(names):
        piece = Piece.entire(parameter, mesh, int(_LOCAL_EXPERT.findall(mapping.megatron_param)[0]))
        rows = piece.there.view(-1, 2).T.flatten() if stack[1] == "gate_up" else piece.there  # gate and up alternate
        yield names, replace(piece, there=rows, transposed=True)
    elif parts := getattr(parameter, "partition_sizes", None):  # TP shards each of Mamba's z, x, B, C and dt
        order = torch.arange(len(shapes[names])).split([size * tp.size() for size in parts])
        order = torch.cat([part.chunk(tp.size())[tp.rank()] for part in order])
        yield from _parted(parameter, 0, order, {names: len(shapes[names])})
    else:
        yield from _plain(names, parameter, shapes, mesh)


def _plain(
    name: str, parameter: nn.Parameter, shapes: Mapping[str, Tensor], mesh: MegatronMesh
) -> Iterator[tuple[str, Piece]]:
    shape = shapes[name].shape
    if parameter.shape == shape:
        yield name, Piece.entire(parameter, mesh)
        return
    dim = int(len(parameter) == shape[0])
    order = mesh.groups.tp.rank() * parameter.shape[dim] + torch.arange(parameter.shape[dim])
    yield from _parted(parameter, dim, order, {name: shape[dim]})


def _parted(parameter: nn.Parameter, dim: int, order: Tensor, sizes: dict[str, int]) -> Iterator[tuple[str, Piece]]:
    """Split a parameter among the tensors in `sizes`, which are thought of as concatenated along `dim`.

    `order` gives each index of the parameter its place in that concatenation. Places past its end pad the vocabulary.
    """
    order = order.to(parameter.device)
    for name, size in sizes.items():
        here = ((order >= 0) & (order < size)).nonzero().squeeze(1)
        yield name, Piece(parameter, dim, here, order[here], counted=True)
        order = order - size
