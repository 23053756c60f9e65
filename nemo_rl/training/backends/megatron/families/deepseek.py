# pyright: reportMissingImports=false
"""DeepSeek-V3 and the families that have its experts: Moonlight, which is of the same type, and GLM."""

from typing import Any

from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.models.deepseek.common import get_common_mapping_list
from megatron.core.transformer import ModuleSpec
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

from nemo_rl.training.backends.megatron import layers
from nemo_rl.training.backends.megatron.families.family import Family
from nemo_rl.training.backends.megatron.families.latent_attention import LatentAttention
from nemo_rl.training.backends.megatron.families.routing import with_biased_router

_MTP_NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "final_layernorm": "shared_head.norm"}


class GLM4MoE(Family):
    """Plain attention. After the first, dense layers come routed experts with shared ones beside them."""

    def settings(self) -> dict[str, Any]:
        config = self.twin.config
        return {
            "moe_layer_freq": [int(self._is_sparse(index)) for index in range(config.num_hidden_layers)],
            "moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts,
            "moe_router_dtype": self.cfg.moe_router_dtype or "fp32",  # as transformers computes it
        }

    def _is_sparse(self, index: int) -> bool:
        return hasattr(self.twin.model.layers[index].mlp, "experts")

    def mlp(self, config: Any, index: int) -> Any:
        spec = layers.mlp_spec(config, sparse=(sparse := self._is_sparse(index)))
        return with_biased_router(spec, normalise=self.twin.config.norm_topk_prob) if sparse else spec

    def mappings(self, bridged: list[Any]) -> list[Any]:
        """GLM-4.5's bridge lacks the local experts. MTP layers are numbered on from the decoder's, as in the files."""
        names = _MTP_NAMES.items()
        mtp = (AutoMapping(f"decoder.layers.*.{ours}.weight", f"model.layers.*.{name}.weight") for ours, name in names)
        return [*bridged, *get_common_mapping_list(), *mtp]


class DeepSeekV3(GLM4MoE):
    """The same experts, with latent attention."""

    def settings(self) -> dict[str, Any]:
        norm = self.twin.model.layers[0].self_attn.kv_a_layernorm  # it does not follow the config's `rms_norm_eps`
        latent = {"attention_latent_norm_epsilon": norm.variance_epsilon, "q_lora_rank": self.twin.config.q_lora_rank}
        return super().settings() | latent

    def attention(self, config: Any) -> Any:
        rotate = apply_rotary_pos_emb_interleave if self.twin.config.rope_interleave else apply_rotary_pos_emb
        return ModuleSpec(LatentAttention, {"rotate": rotate})
