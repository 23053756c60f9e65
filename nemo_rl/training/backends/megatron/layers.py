# pyright: reportMissingImports=false
"""Assembles Megatron's layers. Transformer Engine's modules and the local ones have the same places and names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn
from transformers.models.glm4_moe.modeling_glm4_moe import apply_rotary_pos_emb as apply_partial_rotary_pos_emb
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.training.backends.megatron.balance import LoadBalancingLoss
from nemo_rl.training.backends.megatron.fusions import Rotate, fused_rotation
from nemo_rl.training.packed_sequence import PackedAttender

CARRIER = "attention_bias"
"""The argument that carries a `PackedContext`. No other reaches each layer's attention intact under recomputation."""


@dataclass(frozen=True)
class PackedContext:
    """What the layers need to know of a micro-batch. `specs` and the rotary (cos, sin) are by layer, if it has any."""

    attender: PackedAttender
    specs: dict[int, AttentionSpec]
    rotations: list[tuple[Tensor, Tensor]]
    balance: LoadBalancingLoss | None
    fuses_rope: bool = False

    @property
    def routes(self) -> dict[int, Tensor]:
        return self.attender.routes

    def rotate(self, rotate: Rotate, query: Tensor, key: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Apply a model's rotary function to a layer's [1, heads, tokens, dim] queries and keys."""
        inputs = query, key, *self.rotations[layer]
        return fused_rotation(rotate, *inputs) if self.fuses_rope else rotate(*inputs)


def as_column(hidden: Tensor) -> Tensor:
    """Reshape a packed sequence's states to [tokens, 1, features] with standard strides.

    A transposed [1, tokens, features] tensor counts as contiguous, but torch would multiply it by a frozen weight one
    token at a time.
    """
    return hidden.flatten(0, 1).contiguous().unsqueeze(1)


class PackedAttention(nn.Module):
    """Attention over a packed sequence. Megatron's own applies RoPE by offset, and cannot share a prefix."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._index = layer_number - 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attention_bias: PackedContext, **_: Any
    ) -> Tensor:
        """Map [tokens, 1, heads, dim] queries, keys and values to [tokens, 1, heads × dim]."""
        context = attention_bias
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        if context.rotations:
            cos = context.rotations[self._index][0]
            rotate = apply_rotary_pos_emb if cos.shape[-1] == query.shape[-1] else apply_partial_rotary_pos_emb
            query, key = context.rotate(rotate, query, key, self._index)
        output = context.attender.attend(query, key, value.contiguous(), context.specs[self._index])
        return as_column(output.flatten(2))


class LocalNorm(nn.Module):
    """An RMSNorm. Megatron's local one supports neither sequence parallelism nor Gemma's zero-centred weights."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel  # so its gradient is summed over TP ranks
        self._eps, self._centre = eps, float(config.layernorm_zero_centered_gamma)

    def forward(self, hidden: Tensor) -> Tensor:
        scale = self.weight.float() + self._centre
        return nn.functional.rms_norm(hidden.float(), scale.shape, scale, self._eps).to(hidden.dtype)


class ReplicatedLinear(nn.Linear):
    """A linear layer that each TP rank has whole, and applies to its own tokens. The local layers include none."""

    def __init__(self, inputs: int, outputs: int, config: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def reset_parameters(self) -> None:
        """Draw nothing, since the weight is read afterwards."""

    def forward(self, input: Tensor) -> tuple[Tensor, None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().forward(input), None


def norm_class(config: Any) -> Callable[..., nn.Module]:
    if config.transformer_impl == "local":
        return LocalNorm
    return get_backend(config.transformer_impl).layer_norm(rms_norm=True, for_qk=False)


def attention_spec(config: Any, core: type[nn.Module] = PackedAttention) -> Any:
    backend, norm = get_backend(config.transformer_impl), norm_class(config)
    column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
    qk_norms = {"q_layernorm": norm, "k_layernorm": norm} if config.qk_layernorm else {}
    attention = SelfAttentionSubmodules(linear_qkv=column, core_attention=core, linear_proj=row, **qk_norms)
    return ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention)


def mlp_spec(config: Any, *, sparse: bool) -> Any:
    backend = get_backend(config.transformer_impl)
    if sparse:
        return get_moe_module_spec_for_backend(backend, config.num_moe_experts, config.moe_grouped_gemm)
    linears = MLPSubmodules(linear_fc1=backend.column_parallel_linear(), linear_fc2=backend.row_parallel_linear())
    return partial(MLP.as_mlp_submodule, submodules=linears)


def block_spec(config: Any, attention: Any, mlps: list[Any]) -> Any:
    """Specify a layer for each of `mlps`. No norm is fused into a linear layer, since LoRA needs the norm's output."""
    norm = norm_class(config)
    layer = partial(
        TransformerLayerSubmodules,
        input_layernorm=norm,
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp_bda=get_bias_dropout_add,
    )
    layers = [ModuleSpec(TransformerLayer, submodules=layer(mlp=mlp)) for mlp in mlps]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=norm)


def stage(config: Any) -> range:
    """Return the indices of this pipeline stage's layers."""
    first = get_transformer_layer_offset(config)
    return range(first, first + get_num_layers_to_build(config))


def add_balancing_loss(layer: Any) -> None:
    """Attach the load-balancing loss to the input of the layer's MoE block.

    The loss is taken from the layer's arguments beforehand, since selective recomputation reruns the block without
    them.
    """
    balance: LoadBalancingLoss | None = None

    def enter(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal balance
        balance = kwargs[CARRIER].balance

    layer.register_forward_pre_hook(enter, with_kwargs=True)
    layer.mlp.register_forward_pre_hook(lambda mlp, args: balance.attach(mlp.router, *args) if balance else None)


def add_post_norms(layer: Any, config: Any) -> None:
    """Add Gemma's post-norms where the bridge expects them. The bridge's own layer needs Transformer Engine."""
    for linear in (layer.self_attention.linear_proj, layer.mlp.linear_fc2):
        linear.post_layernorm = norm_class(config)(
            config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon
        )
        linear.register_forward_hook(lambda module, _, output: (module.post_layernorm(output[0]), output[1]))
