# pyright: reportMissingImports=false
"""Multi-token prediction (DeepSeek-AI, 2024, section 2.2), on the last pipeline stage.

At depth k, the paper joins the state of token i to the embedding of token i + k, and predicts token i + k + 1. Here
that result stands at token i + k. A token then needs only its parent's state from the depth before, and predicts its
own children, which also holds where samples share a prefix or branch. Megatron's own block rolls a flat sequence.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from nemo_rl.training.backends.megatron import layers
from nemo_rl.training.backends.megatron.families.family import Family
from nemo_rl.training.backends.megatron.mesh import MegatronMesh


class MTPLayer(nn.Module):
    """One MTP layer. `places` has the index and the name of each layer of its block, as the family numbers them."""

    def __init__(self, config: Any, family: Family, number: int, mesh: MegatronMesh) -> None:
        super().__init__()
        norm, size = layers.norm_class(config), config.hidden_size
        self.enorm, self.hnorm = (norm(config=config, hidden_size=size, eps=config.layernorm_epsilon) for _ in range(2))
        self.eh_proj = layers.ReplicatedLinear(2 * size, size, config)
        # A block has the final norm, and follows the settings for recomputation and FP8.
        spec, self.places = family.mtp_block(config, number)
        self.block = TransformerBlock(config, spec, pg_collection=mesh.groups)

    def forward(self, embedded: Tensor, of_parents: Tensor, context: layers.PackedContext) -> Tensor:
        """Join the tokens' embeddings to their parents' states, all [tokens, 1, hidden], and return the new states."""
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(of_parents)], dim=2))[0]
        own = zip(self.block.layers, self.places, strict=True)  # Megatron numbers these as it does the stage's
        specs = {layer.layer_number - 1: context.specs[index] for layer, index in own if index in context.specs}
        return self.block(hidden, attention_mask=None, **{layers.CARRIER: replace(context, specs=specs)})


def add_mtp_layers(model: Any, family: Family, count: int, mesh: MegatronMesh) -> None:
    """Give the last stage `count` MTP layers as `model.mtp_layers`, and its own copy of the embedding for them."""
    config = model.config
    if mesh.last_stage:
        model.mtp_layers = nn.ModuleList(MTPLayer(config, family, number, mesh) for number in range(count))
    if mesh.last_stage and mesh.stage:
        sizes = model.vocab_size, model.max_sequence_length
        model.embedding = LanguageModelEmbedding(config, *sizes, "none", tp_group=mesh.groups.tp)
        if model.share_embeddings_and_output_weights:
            model.embedding.word_embeddings.weight = model.output_layer.weight
    # With these, Megatron shards both copies of the embedding alike, and sums their gradients.
    config.mtp_num_layers, model.mtp_process = count, mesh.last_stage
    if mesh.pp and hasattr(model, "embedding"):
        model.embedding.word_embeddings.weight.shared_embedding = True
