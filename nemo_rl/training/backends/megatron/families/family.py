"""The base class of a model family. `build.py` lists by `model_type` those that need a subclass."""

from typing import Any

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.training.backends.megatron import layers


class Family:
    """A family that the bridge configures and maps completely. `twin` is the Hugging Face model, on the meta device."""

    def __init__(self, twin: Any, cfg: MegatronConfig) -> None:
        self.twin, self.cfg = twin, cfg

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

    def mappings(self) -> list[Any]:
        """Return the mappings from Megatron's names to Hugging Face's that the family's bridge lacks."""
        return []
