"""The base class of a model family. `build.py` lists by `model_type` those that need a subclass."""

import warnings
from typing import Any

from torch import nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.training.backends.megatron import layers

_BLOCKS = ("input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp")
_TWIN_BLOCKS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_TWIN_BLOCKS_WITH_POST_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Family:
    """A family that the bridge configures and maps completely. `twin` is the Hugging Face model, on the meta device."""

    def __init__(self, twin: Any, cfg: MegatronConfig) -> None:
        self.twin, self.cfg = twin, cfg

    @property
    def has_post_norms(self) -> bool:
        """Whether the model has a norm after its attention and after its MLP, as Gemma does."""
        return hasattr(self.twin.model.layers[0], "post_feedforward_layernorm")

    def provider(self, bridge: Any) -> Any:
        """Return the bridge's provider of a `GPTModel`, which is also Megatron's config."""
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Gemma has no other route in Bridge 0.8
            return bridge.to_megatron_provider(load_weights=False)

    def settings(self) -> dict[str, Any]:
        """Return the settings of Megatron's config that replace the bridge's and the common ones."""
        return {}

    def attention(self, config: Any) -> Any:
        """Specify a layer's attention. `config` is Megatron's."""
        return layers.attention_spec(config)

    def mlp(self, config: Any, index: int) -> Any:
        """Specify the MLP or the experts of the whole model's layer `index`."""
        return layers.mlp_spec(config, sparse=bool(config.num_moe_experts))

    def block_spec(self, config: Any) -> Any:
        """Specify this stage's layers."""
        return layers.block_spec(config, self.attention(config), [self.mlp(config, at) for at in layers.stage(config)])

    def mtp_block(self, config: Any, number: int) -> tuple[Any, dict[int, str]]:
        """Specify the block of an MTP layer. Give each of its layers' index in `twin`, and its name in `mappings`."""
        index = config.num_layers + number
        spec = layers.block_spec(config, self.attention(config), [self.mlp(config, index)])
        return spec, {index: f"decoder.layers.{index}"}

    def mappings(self, bridged: list[Any]) -> list[Any]:
        """Return the mappings from Megatron's names to Hugging Face's, given those of the family's bridge."""
        return bridged

    def blocks(self, model: Any) -> dict[str, nn.Module | None]:
        """Return the embedding, the norms, attention and the MLPs of a stage's `model`, by Hugging Face's names."""
        names = _TWIN_BLOCKS_WITH_POST_NORMS if self.has_post_norms else _TWIN_BLOCKS
        blocks = {"model.embed_tokens": getattr(model, "embedding", None), "model.norm": model.decoder.final_layernorm}
        for layer in model.decoder.layers:
            for name, ours in zip(names, _BLOCKS, strict=True):
                blocks[f"model.layers.{layer.layer_number - 1}.{name}"] = getattr(layer, ours)
        return blocks
