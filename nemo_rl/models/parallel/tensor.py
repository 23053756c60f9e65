"""Tensor and sequence parallelism, as in Megatron-LM (Shoeybi et al., 2019; Korthikanti et al., 2022).

An attention or MLP block is a region: its input fans out, each rank works on its own heads or columns with plain
tensors, and the outputs are summed. Under sequence parallelism, activations outside the regions are sharded by token.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl.errors import UserError
from nemo_rl.models.loading import decoder
from nemo_rl.models.parallel import collectives
from nemo_rl.models.parallel.local import run_locally, shard


def apply_tensor_parallel(model: Any, layers: list[nn.Module], mesh: DeviceMesh, sequence: bool) -> list[nn.Module]:
    """Shard the model in place. Returns the modules whose unsharded parameters get only a part of their gradient."""
    group = mesh.get_group()
    enter = partial(collectives.gather_for_parts, dim=1) if sequence else collectives.fan_out
    leave = partial(collectives.scatter_sum, dim=1) if sequence else collectives.sum_parts
    enter, leave = partial(enter, group=group), partial(leave, group=group)

    regions: list[nn.Module] = []
    for layer in layers:
        if not hasattr(layer, "linear_attn"):
            regions.append(_split_attention(model, layer, mesh))
        mlp: Any = getattr(layer, "mlp", None)
        if hasattr(mlp, "gate_proj"):  # a mixture of experts is left to expert parallelism
            _split_columns(mlp.gate_proj, mesh)
            _split_columns(mlp.up_proj, mesh)
            _split_rows(mlp.down_proj, mesh)
            regions.append(mlp)
    for region in regions:
        region.forward = _region(region.forward, enter, leave)

    if (embedding := model.get_input_embeddings()) is not None:
        first = mesh.get_local_rank() * -(-embedding.num_embeddings // mesh.size())
        shard(embedding, "weight", mesh, 0)
        rows = range(first, first + len(embedding.weight.to_local()))
        padding = embedding.padding_idx
        embedding.padding_idx = padding - first if padding in rows else None
        run_locally(embedding)
        embedding.forward = partial(_embed, embedding.forward, rows, leave)
    if (head := model.get_output_embeddings()) is not None:
        shard(head, "weight", mesh, 0)
        shard(head, "bias", mesh, 0)
    owners = [decoder(model)] if sequence else regions
    return [module for owner in owners for module in owner.modules() if module is not embedding]


def _split_attention(model: Any, layer: nn.Module, mesh: DeviceMesh) -> nn.Module:
    attention: Any = getattr(layer, "self_attn", None)
    norm = getattr(getattr(attention, "q_norm", None), "weight", None)
    standard = all(hasattr(attention, name) for name in ("q_proj", "o_proj", "head_dim"))
    if not standard or (norm is not None and norm.numel() != attention.head_dim):
        raise UserError(
            f"there is no tensor-parallel plan for the attention of `{model.config.model_type}`; "
            "set policy.dtensor_cfg.tensor_parallel_size=1, or name a plan in policy.dtensor_cfg.custom_parallel_plan"
        )
    _split_columns(attention.q_proj, mesh)
    _split_rows(attention.o_proj, mesh)
    for projection in filter(None, (getattr(attention, name, None) for name in ("k_proj", "v_proj"))):
        kv_heads = projection.out_features // attention.head_dim
        if kv_heads % mesh.size() == 0:
            _split_columns(projection, mesh)
        else:  # several ranks' queries share a KV head: all keep the whole projection, and use that head's rows
            first = mesh.get_local_rank() * kv_heads // mesh.size() * attention.head_dim
            run_locally(projection, partial(_rows, slice(first, first + attention.head_dim)))
    return attention


_BY_OUTPUT = ("weight", "bias", "lora_B")


def _rows(rows: slice, name: str, parameter: Tensor) -> Tensor:
    return parameter[rows] if name in _BY_OUTPUT else parameter


def _split_columns(linear: nn.Module, mesh: DeviceMesh) -> None:
    for name in _BY_OUTPUT:
        shard(linear, name, mesh, 0)
    run_locally(linear)


def _split_rows(linear: nn.Module, mesh: DeviceMesh) -> None:
    for name in ("weight", "lora_A"):
        shard(linear, name, mesh, 1)
    run_locally(linear, lambda name, parameter: parameter / mesh.size() if name == "bias" else parameter)


def _region(forward: Any, enter: Any, leave: Any) -> Any:
    """A closure, since `torch.compile` tells partials apart by identity and would compile each layer anew."""

    def run(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = forward(enter(hidden_states), *args, **kwargs)
        return (leave(output[0]), *output[1:]) if isinstance(output, tuple) else leave(output)

    return run


def _embed(forward: Any, rows: range, leave: Any, ids: Tensor) -> Tensor:
    here = (ids >= rows.start) & (ids < rows.stop)
    return leave(forward((ids - rows.start) * here) * here.unsqueeze(-1))
