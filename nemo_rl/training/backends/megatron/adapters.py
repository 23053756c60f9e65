"""LoRA for Megatron's linear layers. As in Automodel and PEFT, q, k and v each get an adapter of their own."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.parallel import collectives
from nemo_rl.training.backends.megatron.layers import ReplicatedLinear
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.backends.megatron.pieces import Piece


class LoRAAdapter(nn.Module):
    """A LoRA adapter for one `Piece` of a fused layer, such as its q part. It is small, so TP does not shard it."""

    def __init__(self, base: Piece, shape: torch.Size, rank: int, scale: float, mesh: MegatronMesh) -> None:
        super().__init__()
        self._base, self._mesh = base, mesh
        self.lora_scale = scale
        self.lora_A = nn.Parameter(base.parameter.new_empty(rank, shape[1]))
        self.lora_B = nn.Parameter(base.parameter.new_empty(shape[0], rank))
        # A rank uses a part of the side on which the layer is sharded, and under SP sees a part of the tokens.
        for parameter, sharded in ((self.lora_A, base.dim == 1), (self.lora_B, base.dim == 0)):
            vars(parameter)["sum_gradients_across_tp_domain"] = sharded or mesh.sequence_parallel

    def hook(self, layer: nn.Module, inputs: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        """Add the adapter's output to the layer's, as a forward hook. Both are [tokens, 1, features]."""
        if not self.lora_scale:
            return result
        (output, bias), base, tp, parted = result, self._base, self._mesh.tp, self._mesh.sequence_parallel
        if isinstance(layer, ReplicatedLinear):
            tp = None
        if base.dim == 1 and tp:
            low = inputs[0] @ self.lora_A.index_select(1, base.there).T
            if parted:
                low = collectives.reduce_scatter_to_sequence_parallel_region(low, tp, 0)
            else:
                low = collectives.reduce_from_parallel_region(low, tp)
            return output + (low * self.lora_scale) @ self.lora_B.T, bias
        low = inputs[0] @ self.lora_A.T
        if tp and parted:
            low = collectives.gather_from_sequence_parallel_region(low, tp, 0)
        elif tp:
            low = collectives.copy_to_tensor_parallel_region(low, tp)
        return output.index_add(2, base.here, (low * self.lora_scale) @ self.lora_B.index_select(0, base.there).T), bias


def add_adapters(
    model: nn.Module,
    pieces: dict[str, list[Piece]],
    targets: dict[str, nn.Linear],
    config: LoRAConfig,
    mesh: MegatronMesh,
) -> None:
    """Add an adapter for each of the Hugging Face `targets` on this stage, and list its weights in `pieces`."""
    owners = {parameter: module for module in model.modules() for parameter in module.parameters(recurse=False)}
    for name, target in targets.items():
        for base in pieces.get(f"{name}.weight", ()):
            adapter = LoRAAdapter(base, target.weight.shape, config.rank(name), config.scale(name), mesh)
            layer = owners[base.parameter]
            layer.add_module(f"{name.rpartition('.')[2]}_adapter", adapter)
            layer.register_forward_hook(adapter.hook, prepend=True)  # before a norm that follows the layer
            pieces |= {f"{name}.{side}": [Piece.entire(p, mesh)] for side, p in adapter.named_parameters()}
