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
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.training.backends.megatron.balance import LoadBalancingLoss
from nemo_rl.training.packed_sequence import PackedAttender

CARRIER = "attention_bias"
"""The argument that carries a `PackedContext`. No other reaches each layer's attention intact under recomputation."""


@dataclass(frozen=True)
class PackedContext:
    """What the layers need to know of a micro-batch. `specs` and the rotary (cos, sin) are listed by layer."""

    attender: PackedAttender
    specs: list[AttentionSpec]
    rotations: list[tuple[Tensor, Tensor]]
    balance: LoadBalancingLoss | None

    @property
    def routes(self) -> dict[int, Tensor]:
        return self.attender.routes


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
        query, key = apply_rotary_pos_emb(query, key, *context.rotations[self._index])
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


def _norm(config: Any) -> Callable[..., nn.Module]:
    if config.transformer_impl == "local":
        return LocalNorm
    return get_backend(config.transformer_impl).layer_norm(rms_norm=True, for_qk=False)


def block_spec(config: Any) -> Any:
    """Specify this stage's layers. No norm is fused into a linear layer, since LoRA needs the norm's output."""
    backend, norm = get_backend(config.transformer_impl), _norm(config)
    column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
    qk_norms = {"q_layernorm": norm, "k_layernorm": norm} if config.qk_layernorm else {}
    attention = SelfAttentionSubmodules(linear_qkv=column, core_attention=PackedAttention, linear_proj=row, **qk_norms)
    if config.num_moe_experts:
        mlp = get_moe_module_spec_for_backend(backend, config.num_moe_experts, config.moe_grouped_gemm)
    else:
        mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    layer = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    layers = [ModuleSpec(TransformerLayer, submodules=layer)] * get_num_layers_to_build(config)
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=norm)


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
        linear.post_layernorm = _norm(config)(
            config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon
        )
        linear.register_forward_hook(lambda module, _, output: (module.post_layernorm(output[0]), output[1]))
