"""Tensor parallelism (TP) and sequence parallelism (SP) as a plan of DTensor `ParallelStyle`s.

The layout is Megatron-LM's (Shoeybi et al., 2019; Korthikanti et al., 2022). Each rank computes its own attention heads
and MLP columns, and the ranks' outputs are summed. Between those blocks the hidden states are replicated or, under SP,
sharded by token. They pass between modules as plain tensors, so a Hugging Face model's code runs unchanged.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from nemo_rl.models import quirks
from nemo_rl.models.loading import decoder, decoder_layers
from nemo_rl.parallel.dtensor import run_locally, shard

# The parameters of a linear layer whose first dimension is its output features.
_BY_OUTPUT = ("weight", "bias", "lora_B")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_LAYER_NORMS = [f"{place}_layernorm" for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")]


def obstacle(model: Any) -> str | None:
    """Return the reason why the plan would not compute what `model` does, or None if it would."""
    for layer in (layer for layer in decoder_layers(model) if not hasattr(layer, "linear_attn")):
        attention: Any = getattr(layer, "self_attn", None)
        if not all(hasattr(attention, name) for name in ("q_proj", "o_proj", "head_dim")):
            return "its attention does not consist of `q_proj`, `k_proj`, `v_proj` and `o_proj`"
        for name, weight in attention.named_parameters():
            # A rank has only some heads, so any other weight must be one that all heads share.
            if (owner := name.split(".")[0]) not in _PROJECTIONS and weight.shape != (attention.head_dim,):
                return f"the `{owner}` of its attention spans all heads"
    return quirks.obstacle(model.config, "tensor_parallel_size")


def apply_tensor_parallel(model: Any, layers: list[nn.Module], mesh: DeviceMesh, sequence: bool) -> list[nn.Module]:
    """Shard the embedding, the head and `layers`, which are this pipeline stage's, in place. `sequence` turns on SP.

    Returns the modules whose unsharded parameters, such as a q/k norm or half of an adapter, see only this rank's heads
    or tokens. The caller must sum those parameters' gradients over the TP ranks.
    """
    between, body, embedding = Shard(1) if sequence else Replicate(), decoder(model), model.get_input_embeddings()
    plan: dict[Any, ParallelStyle] = {
        embedding: _VocabParallelEmbedding(output_layouts=Partial(), desired_output_layouts=between),
        model.get_output_embeddings(): ColwiseParallel(),
    }
    for layer in layers:
        plan |= _layer_plan(layer, mesh.size(), between)
    if sequence and hasattr(getattr(body, "norm", None), "weight"):
        plan[body.norm] = _LocalSequenceParallel()

    by_name = {name: plan[module] for name, module in model.named_modules() if module in plan}
    parallelize_module(model, mesh, by_name, src_data_rank=None)

    owners = [body] if sequence else [module for module, style in plan.items() if isinstance(style, PrepareModuleInput)]
    return [module for owner in owners for module in owner.modules() if module is not embedding]


def _layer_plan(layer: Any, ranks: int, between: Placement) -> dict[Any, ParallelStyle]:
    """Return the style of each module of a decoder layer. `between` is the hidden states' placement between blocks."""
    plan: dict[Any, ParallelStyle] = {}
    if not hasattr(layer, "linear_attn"):
        attention: Any = layer.self_attn
        plan[attention] = _PrepareHiddenStates(input_layouts=between, desired_input_layouts=Replicate())
        plan |= {attention.q_proj: _LoRAColwise(), attention.o_proj: _LoRARowwise(output_layouts=between)}
        for projection in filter(None, (getattr(attention, name, None) for name in ("k_proj", "v_proj"))):
            kv_heads = projection.out_features // attention.head_dim
            plan[projection] = _SharedKVHead(kv_heads) if kv_heads % ranks else _LoRAColwise()
    if hasattr(mlp := getattr(layer, "mlp", layer), "gate_proj"):  # a mixture of experts is left to expert parallelism
        plan[mlp] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan |= {mlp.gate_proj: _LoRAColwise(), mlp.up_proj: _LoRAColwise()}
        plan[mlp.down_proj] = _LoRARowwise(output_layouts=between)
    if between.is_shard():
        plan |= {getattr(layer, name, None): _LocalSequenceParallel(use_local_output=True) for name in _LAYER_NORMS}
    return plan


class _PrepareHiddenStates(PrepareModuleInput):
    """`PrepareModuleInput` for `hidden_states` alone, which some models pass by position and others by keyword."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            (hidden,) = self._prepare_input_fn(args[:1] or (kwargs["hidden_states"],), device_mesh)
            return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

        module.register_forward_pre_hook(prepare, with_kwargs=True)
        return module


class _LoRAColwise(ColwiseParallel):
    """`ColwiseParallel` for a layer that may have an adapter. B is sharded like the weight, and A is replicated."""

    def _partition_linear_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        for parameter in _BY_OUTPUT:
            shard(module, parameter, device_mesh, 0)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        run_locally(super()._apply(module, device_mesh))
        return _unwrap_and_rewrap(module, device_mesh, input_gradient=Partial(), output=Shard(2))


class _LoRARowwise(RowwiseParallel):
    """`RowwiseParallel` for a layer that may have an adapter. A is sharded like the weight, and B is replicated."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        shard(module, "lora_A", device_mesh, 1)
        ranks = device_mesh.size()  # every rank adds the bias, and their outputs are then summed
        run_locally(super()._apply(module, device_mesh), lambda name, value: value / ranks if name == "bias" else value)
        return _unwrap_and_rewrap(module, device_mesh, input_gradient=Shard(2), output=Partial())


class _LocalSequenceParallel(SequenceParallel):
    """`SequenceParallel` for a norm that keeps its fused kernel, and that stays frozen if it was."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        trainable = any(parameter.requires_grad for parameter in module.parameters())  # torch 2.13 forgets this
        run_locally(super()._apply(module, device_mesh).requires_grad_(trainable))
        return _unwrap_and_rewrap(module, device_mesh, input_gradient=Shard(1), output=Shard(1))


def _unwrap_and_rewrap(module: Any, mesh: DeviceMesh, input_gradient: Placement, output: Placement) -> nn.Module:
    """Give a layer's `forward` plain [1, tokens, features] tensors, between the style's two redistributions.

    The layer thus keeps its own kernels, which take no DTensors, and an adapter needs no collective of its own.
    """
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].to_local(grad_placements=[input_gradient]))
    module.register_forward_hook(lambda _, __, result: DTensor.from_local(result, mesh, [output]), prepend=True)
    return module


class _SharedKVHead(ParallelStyle):
    """A key or value projection with fewer heads than ranks. Each rank stores all of it and computes one head."""

    def __init__(self, heads: int) -> None:
        self.heads = heads

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        head, size = device_mesh.get_local_rank() * self.heads // device_mesh.size(), module.out_features // self.heads
        run_locally(module, lambda name, weight: weight.narrow(0, head * size, size) if name in _BY_OUTPUT else weight)
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].to_local(grad_placements=[Partial()]))
        return module


class _VocabParallelEmbedding(PrepareModuleOutput):
    """An embedding sharded by token id. Each rank gives zeros for the ids of the others, and the outputs are summed.

    Unlike `RowwiseParallel`, it runs the module's own `forward` on plain tensors. That serves a vocabulary that TP does
    not divide, a padding row, and Gemma's scaling of the embeddings.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        first = device_mesh.get_local_rank() * -(-module.num_embeddings // device_mesh.size())
        shard(module, "weight", device_mesh, 0)
        rows = range(first, first + len(module.weight.to_local()))
        module.padding_idx = module.padding_idx - first if module.padding_idx in rows else None
        run_locally(module)
        module.forward = partial(_embed, module.forward, rows)
        return super()._apply(module, device_mesh)


def _embed(forward: Any, rows: range, ids: Tensor) -> Tensor:
    here = (ids >= rows.start) & (ids < rows.stop)
    return forward((ids - rows.start) * here) * here.unsqueeze(-1)
