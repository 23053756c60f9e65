"""What is particular to a model, read from its config."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from nemo_rl.models.hook import ATTENTION

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """`ATTENTION` where our hook can stand in for the model's attention, else None for transformers' own choice."""
    return ATTENTION if only_attends(config) else None


def only_attends(config: PreTrainedConfig) -> bool:
    """Whether tokens meet only in attention layers that our hook reaches, so that a KV cache is all the state."""
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    return model_class._supports_attention_backend and not model_class._is_stateful and kinds <= _ATTENTION_LAYERS
