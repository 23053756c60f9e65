# pyright: reportMissingImports=false
"""Multi-head latent attention (DeepSeek-AI, 2024), with Megatron's names for its layers.

Megatron's own module applies RoPE by offset, and so cannot share a prefix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.models.backends import get_backend
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.training.backends.megatron.layers import PackedContext, ReplicatedLinear, as_column, norm_class


class LatentAttention(nn.Module):
    """TP shards the up-projections by head. Each rank applies the narrow down-projections to its own tokens.

    That needs sequence parallelism, as a mixture of experts does anyway. `rotate` is the family's rotary function.
    """

    def __init__(self, config: Any, layer_number: int, pg_collection: Any, rotate: Callable, **_: Any) -> None:
        super().__init__()
        self._index, self._rotate, self._tp = layer_number - 1, rotate, pg_collection.tp
        self._nope, self._rope, self._value = config.qk_head_dim, config.qk_pos_emb_head_dim, config.v_head_dim
        self._recompute = config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
        backend, heads, hidden = get_backend(config.transformer_impl), config.num_attention_heads, config.hidden_size
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
        common |= {"is_expert": False, "tp_group": self._tp}
        column = partial(backend.column_parallel_linear(), gather_output=False, **common)
        norm = partial(norm_class(config), config=config, eps=config.attention_latent_norm_epsilon)

        if config.q_lora_rank is None:
            self.linear_q_proj = column(hidden, heads * (self._nope + self._rope))
        else:
            self.linear_q_down_proj = ReplicatedLinear(hidden, config.q_lora_rank, config)
            self.q_layernorm = norm(hidden_size=config.q_lora_rank)
            self.linear_q_up_proj = column(config.q_lora_rank, heads * (self._nope + self._rope))
        self.linear_kv_down_proj = ReplicatedLinear(hidden, config.kv_lora_rank + self._rope, config)
        self.kv_layernorm = norm(hidden_size=config.kv_lora_rank)
        self.linear_kv_up_proj = column(config.kv_lora_rank, heads * (self._nope + self._value))
        self.linear_proj = backend.row_parallel_linear()(heads * self._value, hidden, input_is_parallel=True, **common)

    def forward(self, hidden: Tensor, *, attention_bias: PackedContext, **_: Any) -> tuple[Tensor, None]:
        """Map [tokens, 1, hidden] states to the same shape. Megatron expects a bias beside them."""
        if hasattr(self, "linear_q_proj"):
            query = self.linear_q_proj(hidden)[0]
        else:
            query = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)[0]))[0]
        down = self.linear_kv_down_proj(hidden)[0]
        latent, rotary_key = (part.contiguous() for part in down.tensor_split([-self._rope], dim=-1))
        if self._tp.size() > 1:
            rotary_key = gather_from_sequence_parallel_region(rotary_key, group=self._tp)
        inputs = query, self.linear_kv_up_proj(self.kv_layernorm(latent))[0], rotary_key, attention_bias
        if self._recompute:
            return self.linear_proj(checkpoint(self._attend, *inputs, use_reentrant=False, preserve_rng_state=False))
        return self.linear_proj(self._attend(*inputs))

    def _attend(self, query: Tensor, key_value: Tensor, rotary_key: Tensor, context: PackedContext) -> Tensor:
        def by_head(states: Tensor, *sizes: int) -> tuple[Tensor, ...]:
            return states.unflatten(2, (-1, sum(sizes))).permute(1, 2, 0, 3).split(sizes, dim=3)

        query, rotary_query = by_head(query, self._nope, self._rope)
        key, value = by_head(key_value, self._nope, self._value)
        (rotary_key,) = by_head(rotary_key, self._rope)
        rotary_query, rotary_key = context.rotate(self._rotate, rotary_query, rotary_key, self._index)
        query = torch.cat([query, rotary_query], dim=3)
        key = torch.cat([key, rotary_key.expand_as(rotary_query)], dim=3)
        width = max(self._nope + self._rope, self._value)  # flash attention takes one width for all three
        query, key, value = (
            nn.functional.pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in (query, key, value)
        )
        output = context.attender.attend(query, key, value.contiguous(), context.specs[self._index])
        return as_column(output[..., : self._value].flatten(2))
