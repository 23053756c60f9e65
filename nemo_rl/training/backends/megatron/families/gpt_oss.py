# pyright: reportMissingImports=false
"""gpt-oss. The bridge sets up its experts, with their biases and clamped SwiGLU. Attention sinks are added here."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import apply_rotary_pos_emb

from nemo_rl.training.backends.megatron import layers
from nemo_rl.training.backends.megatron.families.family import Family


class AttentionWithSinks(nn.Module):
    """`PackedAttention` with a learned sink for each head, which Megatron calls the softmax's offset."""

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._index, heads = layer_number - 1, config.num_attention_heads // config.tensor_model_parallel_size
        self.softmax_offset = nn.Parameter(torch.empty(heads, dtype=config.params_dtype))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attention_bias: layers.PackedContext, **_: Any
    ) -> Tensor:
        context, spec = attention_bias, attention_bias.specs[self._index]
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        query, key = context.rotate(apply_rotary_pos_emb, query, key, self._index)
        output = context.attender.attend_blockwise(query, key, value.contiguous(), spec, self.softmax_offset)
        return layers.as_column(output.flatten(2))


class GptOss(Family):
    def attention(self, config: Any) -> Any:
        return layers.attention_spec(config, AttentionWithSinks)

    def mlp(self, config: Any, index: int) -> Any:
        """Mend two faults of Megatron's experts that have biases."""
        spec = super().mlp(config, index)

        def build(**arguments: Any) -> nn.Module:
            moe = spec(**arguments)
            for parameter in moe.experts.parameters():  # their own reduction already sums over the TP ranks
                parameter.sequence_parallel = False
            for expert in getattr(moe.experts, "local_experts", ()):
                # The last bias is added in place, which autograd forbids on the view that the layer returns.
                expert.linear_fc2.register_forward_hook(lambda _, __, output: (output[0].clone(), output[1]))
            return moe

        return build
