"""The model's forward pass over the paged cache, in transformers' own modules or in fused kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.generation.engines.builtin.cache import KVCache
from nemo_rl.generation.engines.builtin.sampler import Draw
from nemo_rl.kernels import paged_attention, sampling
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.paged_attention import LayerCache, PagedBatch
from nemo_rl.models import lora
from nemo_rl.models.vision import ImageInputs


@dataclass(frozen=True)
class Kernels:
    """The functions of `nemo_rl.kernels` that a step calls. By default they are the plain references."""

    store: Callable[[Tensor, Tensor, LayerCache, PagedBatch], None] = paged_attention.store
    attend: Callable[[Tensor, LayerCache, PagedBatch, float, float | None], Tensor] = paged_attention.attend
    draw: Draw = sampling.draw


@dataclass(frozen=True)
class Inputs:
    """The tokens of one forward pass, end to end.

    Attributes:
        ids: [tokens]
        positions: [tokens] their rotary positions.
        batches: the attention tables of each group of layers.
        wanted: the tokens whose logits are wanted, or None for all.
    """

    ids: Tensor
    positions: Tensor
    batches: Sequence[PagedBatch]
    wanted: Tensor | None = None
    image_inputs: ImageInputs | None = None


type ForwardPass = Callable[[Inputs, KVCache, Kernels], Tensor]
"""Writes the tokens' keys and values to the cache, and returns [wanted, vocabulary] logits."""


class ModuleForward:
    """Calls the unmodified Hugging Face model, and supplies only its attention."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, inputs: Inputs, cache: KVCache, kernels: Kernels) -> Tensor:
        logits = self._model(
            input_ids=inputs.ids[None],
            position_ids=inputs.positions[None],
            use_cache=False,
            logits_to_keep=0 if inputs.wanted is None else inputs.wanted,
            attender=_PagedAttender(cache, inputs.batches, kernels),
            **({"image_inputs": inputs.image_inputs} if inputs.image_inputs else {}),
        ).logits[0]
        kept_all = inputs.wanted is not None and len(logits) > len(inputs.wanted)  # a few models ignore the argument
        return logits[inputs.wanted] if kept_all else logits


class _PagedAttender:
    def __init__(self, cache: KVCache, batches: Sequence[PagedBatch], kernels: Kernels) -> None:
        self._layers = zip(cache.layers, cache.views, cache.group_of, strict=True)
        self._dtype, self._batches, self._kernels = cache.dtype, batches, kernels

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        layer, view, group = next(self._layers)
        queries, keys, values = (x[0].transpose(0, 1).to(self._dtype) for x in (query, key, value))
        if layer.source is None:
            self._kernels.store(keys, values, view, self._batches[group])
        return self._kernels.attend(queries, view, self._batches[group], spec.scale, spec.softcap)[None].to(value.dtype)


class FusedForward:
    """A Llama-style model in 11 launches for each layer: four matrix products, and Triton kernels between them.

    It merges the query, key and value weights, and the gate and up weights. The model's parameters become views of the
    merged ones, so nothing is stored twice and a refit reaches them. Under LoRA it calls those layers one by one
    instead, since their weights may be the trainer's, or packed.
    """

    FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

    def __init__(self, model: Any) -> None:
        self._body, self._head = model.model, model.lm_head
        join = _one_by_one if lora.adapted(dict(model.named_parameters())) else _merge
        self._merged = [
            (join(layer.self_attn, "q_proj", "k_proj", "v_proj"), join(layer.mlp, "gate_proj", "up_proj"))
            for layer in self._body.layers
        ]

    @classmethod
    def takes(cls, model: Any) -> bool:
        return model.config.model_type in cls.FAMILIES and model.config.hidden_act == "silu"

    def __call__(self, inputs: Inputs, cache: KVCache, kernels: Kernels) -> Tensor:
        from nemo_rl.kernels.cuda.layers import add_rms_norm, rotate_and_store, swiglu

        def normed(norm: Any, update: Tensor | None) -> Tensor:
            return add_rms_norm(residual, update, norm.weight, norm.variance_epsilon)

        residual, update = self._body.embed_tokens(inputs.ids), None
        cos, sin = (own[0].contiguous() for own in self._body.rotary_emb(residual, inputs.positions[None]))
        for index, (layer, (qkv, gate_up)) in enumerate(zip(self._body.layers, self._merged, strict=True)):
            attention, spec, view = layer.self_attn, cache.layers[index].spec, cache.views[index]
            batch, norms = inputs.batches[cache.group_of[index]], None
            if hasattr(attention, "q_norm"):
                norms = attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon
            projected = qkv(normed(layer.input_layernorm, update))
            query = rotate_and_store(projected, (cos, sin), norms, view, batch.slots)
            update = attention.o_proj(kernels.attend(query, view, batch, spec.scale, spec.softcap).flatten(1))
            update = layer.mlp.down_proj(swiglu(gate_up(normed(layer.post_attention_layernorm, update))))
        hidden = normed(self._body.norm, update)
        return self._head(hidden if inputs.wanted is None else hidden[inputs.wanted])


def _one_by_one(owner: Any, *names: str) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.cat([getattr(owner, name)(x) for name in names], -1)


def _merge(owner: Any, *names: str) -> Callable[[Tensor], Tensor]:
    """Return a linear layer that computes these layers' outputs side by side."""
    merged = {}
    for kind in ("weight", "bias"):
        parts = [getattr(getattr(owner, name), kind) for name in names]
        if parts[0] is not None:
            merged[kind] = torch.cat([part.data for part in parts])
            for part, view in zip(parts, merged[kind].split([len(part) for part in parts]), strict=True):
                part.data = view
    return partial(linear, **merged)
