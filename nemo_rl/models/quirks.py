"""Reads from a model's config the features that need special treatment, such as soft caps or tied embeddings."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    PreTrainedConfig,
)

from nemo_rl.models.hook import ATTENTION

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# Their linear-attention layers are `linear_attn` modules, which `hook_recurrent_layers` reaches.
_HOOKED_RECURRENT = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
# They take a custom attention function, but need more of it than `AttentionSpec` says: sinks or a mask.
_OWN_ATTENTION = {"gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash", "deepseek_v4", "hy_v4", "doge"}
# These declare that they take a custom attention function, but their layers do not pass the attender on.
_OWN_ATTENTION |= {"moshi", "nemotron"}
# What a built model does not show. The sweep in tests/families holds these tables to transformers.
_UNTRAINABLE = {
    family: cause
    for families, cause in {
        "cpmant xlnet": "its tokens attend to later ones",
        "gemma4_assistant gemma4_unified_assistant": "it only drafts tokens, from the states of another model",
        "blt": "it groups bytes into patches",
        "chameleon": "it masks the logits of its image tokens",
        "diffusion_gemma": "it denoises whole blocks of tokens",
        "idefics": "it cannot run without an image",
        "prophetnet": "it predicts from streams of n-grams, and not from its last hidden state",
        "shieldgemma2": "it is a classifier of images",
        "musicgen musicgen_melody": "it predicts several streams of audio codes",
    }.items()
    for family in families.split()
}
_OBSTACLES = {
    ("diffllama", "tensor_parallel_size"): "its attention subtracts one half of the heads from the other",
    ("gemma3n_text", "tensor_parallel_size"): "its MLP takes statistics over all of its columns",
    ("mllama_text_model", "tensor_parallel_size"): "its attention has a fixed number of heads",
    ("nanochat", "pipeline_parallel_size"): "it applies its final norm before the first layer too",
    ("xlm", "activation_checkpointing"): "its layers add to a cache each time that they run",
}
_QK_NORMS = ("qwen3", "gemma3", "gemma4")
VISION_FAMILIES = ("gemma3", "gemma4", "idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
VISION_FAMILIES += ("qwen3_vl_moe", "qwen3_5_moe")


def text_config(config: PreTrainedConfig) -> Any:
    """Return the language model's part of a config."""
    return config.get_text_config(decoder=True)


def setting(config: PreTrainedConfig, *names: str) -> Any:
    """Return the first of these settings of the language model that has a truthy value, or None."""
    text = text_config(config)
    values = text.to_dict()  # not attributes: transformers refuses to read one that differs between layers
    if text.model_type == "nemotron_h":  # its config leaves out its depth, and counts experts even if no layer has any
        values["num_hidden_layers"] = text.num_hidden_layers
        values["n_routed_experts"] = "moe" in text.layer_types and text.n_routed_experts
    return next(filter(None, (values.get(text.attribute_map.get(name, name)) for name in names)), None)


def takes_images(config: PreTrainedConfig) -> bool:
    """Whether the run uses images. `load_config` records `policy.is_vlm` in the config, for workers and checkpoints."""
    return getattr(config, "is_vlm", False)


def model_class(config: PreTrainedConfig) -> Any:
    """Return the model's class with a language head. Qwen3.5 has one with its vision tower, and one without."""
    whole = takes_images(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if whole else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]


def wraps_language_model(config: PreTrainedConfig) -> bool:
    """Whether the model is a causal language model with towers beside it, and also runs on text alone."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    arguments = inspect.signature(model_class(config).forward).parameters
    needed = {name for name, own in arguments.items() if own.default is own.empty and own.kind is not own.VAR_KEYWORD}
    return "input_ids" in arguments and needed <= {"self", "input_ids"}


def untrainable(config: PreTrainedConfig) -> str | None:
    """Return the reason why this family cannot be trained, if it has one that its modules do not show."""
    if config.model_type == "xlm" and not config.causal:
        return "its config lets tokens attend to later ones"
    return _UNTRAINABLE.get(config.model_type)


def obstacle(config: PreTrainedConfig, key: str) -> str | None:
    """Return the reason why this family cannot use a key of `dtensor_cfg`, if its modules do not show it."""
    return _OBSTACLES.get((text_config(config).model_type, key))


def looks_ahead(config: PreTrainedConfig) -> Literal["always", "in windows"] | None:
    """Say in which layers an image's tokens attend both ways: all, those with a sliding window, or none."""
    if config.model_type == "gemma3":
        return "always"
    return "in windows" if setting(config, "use_bidirectional_attention") == "vision" else None


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return `ATTENTION` if our hook can replace the model's attention, or None to let transformers choose."""
    return ATTENTION if is_attention_only(config) else None


def is_attention_only(config: PreTrainedConfig) -> bool:
    """Whether tokens interact only in attention layers that our hook reaches, so that a KV cache is the only state."""
    kinds = [model_class(config)]
    if (text := type(text_config(config))) is not type(config) and text in MODEL_MAPPING:
        kinds.append(MODEL_MAPPING[text])  # a wrapper such as LLaVA takes any language model
    return (
        all(kind._supports_attention_backend and not kind._is_stateful for kind in kinds)
        and set(setting(config, "layer_types") or ()) <= _ATTENTION_LAYERS
        and not has_own_attention(config)
        # Llama 4's layers without RoPE scale a query by its place in the row, whatever its position id.
        and not (setting(config, "attn_temperature_tuning") and not all(setting(config, "no_rope_layers")))
    )


def supports_packing(config: PreTrainedConfig, on_megatron: bool = False) -> bool:
    """Whether the trainer can pack samples, share prefixes and shard the sequence. All of Megatron's layers can."""
    return on_megatron or is_attention_only(config) or text_config(config).model_type in _HOOKED_RECURRENT


def has_own_attention(config: PreTrainedConfig) -> bool:
    """Whether the model's attention does more than an `AttentionSpec` says, as one with sinks does."""
    return text_config(config).model_type in _OWN_ATTENTION


def head_size(config: PreTrainedConfig) -> int:
    """Return the size of one attention head."""
    return setting(config, "head_dim") or setting(config, "hidden_size") // heads(config)[0]


def heads(config: PreTrainedConfig) -> tuple[int, int]:
    """Return the numbers of query heads and of key-value heads."""
    query = setting(config, "num_attention_heads") or 1
    return query, setting(config, "num_key_value_heads") or query


def experts(config: PreTrainedConfig) -> int:
    """Return the number of routed experts in a layer, which is 0 for a dense model."""
    count = setting(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return count or (setting(config, "ffn_config") or {}).get("moe_num_experts", 0)  # where DBRX has it


def mlp_width(config: PreTrainedConfig, *names: str) -> int | None:
    """Return the first of these widths that is set. If it differs between layers, return the largest."""
    width = setting(config, *names)
    return max(width) if isinstance(width, list) else width


def is_tied(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", None) or setting(config, "tie_word_embeddings"))


def has_qk_norms(config: PreTrainedConfig) -> bool:
    return text_config(config).model_type.startswith(_QK_NORMS) or bool(setting(config, "use_qk_norm"))


def logit_transform(config: PreTrainedConfig) -> tuple[float, float | None]:
    """Return the scale factor and the soft cap that the model applies to its logits, in that order."""
    # Only settings that the class's `forward` reads count: LLaVA ignores those of the language model that it wraps.
    text, read = text_config(config), inspect.unwrap(model_class(config).forward).__code__.co_names

    def applied(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names if name in read)), None)

    factor = applied("logit_scale", "lm_head_multiplier", "output_multiplier") or 1.0
    scaling = applied("logits_scaling", "logits_mup_width_multiplier") or 1.0
    factor *= scaling if text.model_type == "hyperclovax" else 1 / scaling
    return factor, applied("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def fixed_rope_limit(config: PreTrainedConfig) -> int | None:
    """Return the length past which the model's rotary frequencies depend on the input, if there is one."""
    rope, longest = setting(config, "rope_parameters") or {}, setting(config, "max_position_embeddings")
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # or one for each layer type
        if kind.get("rope_type") == "longrope":
            return kind.get("original_max_position_embeddings", longest)
        if kind.get("rope_type") == "dynamic":
            return longest
    return None


def engine_reads_files(config: PreTrainedConfig) -> bool:
    """Whether an engine must load the model's files, because a refit would not replace all of its dummy weights."""
    return text_config(config).model_type.startswith("gemma")


def _window(config: PreTrainedConfig) -> int | None:
    kinds = setting(config, "layer_types")
    return setting(config, "sliding_window") if not kinds or "sliding_attention" in kinds else None


def describe(config: PreTrainedConfig, tensor_parallel_size: int = 1, on_megatron: bool = False) -> Iterator[str]:
    """Yield one line for each quirk that the model has, which says how it is handled."""
    factor, cap = logit_transform(config)
    if is_tied(config):
        yield "tied embeddings: one tensor; across pipeline stages, two with summed gradients"
    if cap:
        yield f"logit soft cap {cap}: applied in the chunked head"
    if factor != 1:
        yield "scaled logits: applied in the chunked head"
    if cap := setting(config, "attn_logit_softcapping"):
        yield f"attention soft cap {cap}: applied in flex attention on CUDA, and elsewhere in tiles"
    if window := _window(config):
        yield f"sliding window {window}: counted in positions, not row offsets"
    if has_qk_norms(config):
        yield "q/k norms: their gradients are summed over tensor-parallel ranks"
    if heads(config)[1] < tensor_parallel_size:
        yield "fewer KV heads than tensor-parallel ranks: each rank computes the one that its queries use"
    if setting(config, "vocab_size") % tensor_parallel_size:
        yield (
            "a vocabulary that the tensor-parallel size does not divide: "
            "the last shard is shorter; Megatron pads it with rows that get no probability"
        )
    if layers := setting(config, "num_kv_shared_layers"):
        yield f"{layers} layers with shared KV: they attend to an earlier layer's keys and values"
    if count := experts(config):
        yield f"{count} experts: trained with no balancing loss, unless `megatron_cfg` asks for one"
    if not supports_packing(config, on_megatron):
        yield (
            "attention or state that the flat layout cannot describe: "
            "one sample or pair in each micro-batch, with no packing or shared prefix"
        )
    elif on_megatron and "linear_attention" in (setting(config, "layer_types") or ()):
        yield "Mamba layers: their scan runs on each whole sample, so sharing a prefix saves only their projections"
    elif not (on_megatron or is_attention_only(config)):
        yield (
            "linear-attention layers: "
            "they run on each whole sample, so neither sharing nor context parallelism saves their work"
        )
    if engine_reads_files(config):
        yield (
            "generation load format `auto`: "
            "a refit does not carry its embedding scale, so an engine must build that itself, as the built-in one does"
        )
