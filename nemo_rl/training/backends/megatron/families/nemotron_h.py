# pyright: reportMissingImports=false
"""Nemotron-H, each of whose layers is one of Mamba-2, attention, an MLP and a mixture of experts.

Each is built as one half of a `TransformerLayer`, with Mamba in attention's place. Megatron's `HybridStack` would not
hand its Mamba layers the description of the packed sequence.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest import mock

from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import nn

from nemo_rl.models import quirks
from nemo_rl.training.backends.megatron import layers
from nemo_rl.training.backends.megatron.families.family import Family
from nemo_rl.training.backends.megatron.families.mamba import PackedMamba
from nemo_rl.training.backends.megatron.families.routing import with_biased_router


class NemotronH(Family):
    def provider(self, bridge: Any) -> Any:
        settings = bridge._model_bridge.hf_config_to_provider_kwargs(bridge.hf_pretrained)
        fields = GPTModelProvider.__dataclass_fields__.keys() - {"mtp_hybrid_override_pattern"}  # `GPTModel` refuses it
        return GPTModelProvider(**{name: value for name, value in settings.items() if name in fields})

    def settings(self) -> dict[str, Any]:
        experts = quirks.experts(self.twin.config)
        settings = {
            "is_hybrid_model": False,
            "fp32_residual_connection": False,  # transformers ignores `residual_in_fp32`
            "moe_router_dtype": self.cfg.moe_router_dtype or "fp32",  # as transformers computes it
            "moe_router_enable_expert_bias": bool(experts),
        }
        unused = ("num_moe_experts", "moe_ffn_hidden_size", "moe_router_group_topk", "moe_latent_size")
        return settings if experts else settings | dict.fromkeys(unused)

    def block_spec(self, config: Any) -> Any:
        return self._block(config, layers.stage(config))

    def mtp_block(self, config: Any, number: int) -> tuple[Any, dict[int, str]]:
        places = {config.num_layers + at: f"mtp.layers.{at}" for at in (2 * number, 2 * number + 1)}
        return self._block(config, places), places

    def _twin_layer(self, index: int) -> Any:
        decoder = self.twin.model.layers
        return decoder[index] if index < len(decoder) else self.twin.mtp.layers[index - len(decoder)]

    def _block(self, config: Any, indices: Iterable[int]) -> Any:
        specs = [ModuleSpec(TransformerLayer, submodules=self._layer(config, index)) for index in indices]
        return TransformerBlockSubmodules(layer_specs=specs, layer_norm=layers.norm_class(config))

    def _layer(self, config: Any, index: int) -> Any:
        twin, norm = self._twin_layer(index), layers.norm_class(config)
        if twin.block_type in ("mlp", "moe"):
            mlp = self.mlp(config, index)
            return TransformerLayerSubmodules(pre_mlp_layernorm=norm, mlp=mlp, mlp_bda=get_bias_dropout_add)
        mamba = twin.block_type == "linear_attention"
        mixer = ModuleSpec(PackedMamba, {"twin": twin.mixer}) if mamba else self.attention(config)
        return TransformerLayerSubmodules(
            input_layernorm=norm, self_attention=mixer, self_attn_bda=get_bias_dropout_add
        )

    def mlp(self, config: Any, index: int) -> Any:
        if self._twin_layer(index).block_type == "mlp":
            return layers.mlp_spec(config, sparse=False)
        moe = with_biased_router(layers.mlp_spec(config, sparse=True), normalise=self.twin.config.norm_topk_prob)
        return partial(_with_local_latent_projections, moe)

    def mappings(self, bridged: list[Any]) -> list[Any]:
        """The bridge has the names of the published files, whose `backbone` transformers calls `model`.

        Its mappings for MTP are for Megatron's own block, and so the decoder's are used for those layers too.
        """
        decoder = [mapping for mapping in bridged if not mapping.megatron_param.startswith("mtp.")]
        mtp = (f"mtp.layers.*.{name}.weight" for name in ("enorm", "hnorm", "eh_proj", "final_layernorm"))
        return [
            *(_renamed(mapping, "decoder.", "model.") for mapping in decoder),
            *(_renamed(mapping, "mtp.", "mtp.") for mapping in decoder if ".layers." in mapping.megatron_param),
            *(AutoMapping(name, name) for name in mtp),
        ]

    def blocks(self, model: Any) -> dict[str, nn.Module | None]:
        blocks = {"model.embeddings": getattr(model, "embedding", None), "model.norm_f": model.decoder.final_layernorm}
        for layer in model.decoder.layers:
            first_half = self.twin.model.layers[index := layer.layer_number - 1].block_type.endswith("attention")
            blocks[f"model.layers.{index}.norm"] = layer.input_layernorm if first_half else layer.pre_mlp_layernorm
            blocks[f"model.layers.{index}.mixer"] = layer.self_attention if first_half else layer.mlp
        return blocks


def _renamed(mapping: Any, ours: str, theirs: str) -> Any:
    """Copy one of the bridge's mappings, with other prefixes for Megatron's names and for Hugging Face's."""

    def loaded(name: str) -> str:
        return name.replace("backbone.", theirs)

    mapping, names = copy.copy(mapping), mapping.hf_param
    mapping.hf_param = loaded(names) if isinstance(names, str) else {k: loaded(v) for k, v in names.items()}
    mapping.megatron_param = mapping.megatron_param.replace("decoder.", ours).replace(".mixer.", ".self_attention.")
    return mapping


def _with_local_latent_projections(build: Callable[..., nn.Module], **arguments: Any) -> nn.Module:
    """Build a mixture of experts. Megatron has only Transformer Engine's projections to and from a latent size."""

    def linear(inputs: int, outputs: int, config: Any, **_: Any) -> nn.Module:
        return layers.ReplicatedLinear(inputs, outputs, config)

    with mock.patch.multiple(moe_layer, HAVE_TE=True, TELinear=linear):
        return build(**arguments)
