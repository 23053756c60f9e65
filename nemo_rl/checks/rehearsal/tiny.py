"""Builds a tiny random model of a given architecture, with a byte-level tokenizer."""

import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from nemo_rl.checks.rehearsal import image_processor
from nemo_rl.models.quirks import takes_images
from nemo_rl.models.remote_code import has_own_code

_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_HEADS, _HEAD_SIZE = 4, 16
# Each is the most that a setting may be. One that is off stays off, so the model keeps its kinds of layer.
_LIMITS = {
    name: limit
    for names, limit in {
        "num_hidden_layers depth linear_num_key_heads num_experts_per_tok top_k_experts": 2,
        "num_attention_heads linear_num_value_heads num_experts num_local_experts n_routed_experts": _HEADS,
        "sliding_window hidden_size_per_layer_input": 8,
        "head_dim query_pre_attn_scalar linear_key_head_dim linear_value_head_dim": _HEAD_SIZE,
        "scale_factor pooling_kernel_size": 2,
        "patch_size mm_tokens_per_image": 4,
        "image_size window_size num_position_embeddings": 16,
        "position_embedding_size": 64,
        "moe_intermediate_size shared_expert_intermediate_size": 32,
        "hidden_size out_hidden_size output_proj_dims": _HEADS * _HEAD_SIZE,
        "intermediate_size n_inner": 96,
    }.items()
    for name in names.split()
}


def _tokenizer(merged: bool, vision: image_processor.TinyImageProcessor | None) -> PreTrainedTokenizerFast:
    merges = [(first, second) for first in string.ascii_lowercase for second in "aeiou"] if merged else []
    tokens = [*_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template, more = (_TEMPLATE.replace("IMAGE", vision.written), vision.tokens) if vision else (_TEMPLATE, {})
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **_TOKENS, **more)


def save(config: PreTrainedConfig, folder: Path, seed: int, *, merged: bool = False) -> None:
    """Save a tiny model with the architecture of `config`, and its tokenizer, to `folder`.

    With `merged`, the tokenizer joins each vowel to the letter before it, which gives a teacher a different vocabulary.
    """
    vision = image_processor.of(config.model_type) if takes_images(config) else None
    tokenizer = _tokenizer(merged, vision)
    config = type(config).from_dict(_shrunk(config, tokenizer))
    # The class that the real files are saved from, which has the towers even if a run trains only the text model.
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    named = getattr(transformers, architecture := (config.architectures or [""])[0], None)
    if has_own_code(config):
        scores = architecture.endswith("ForSequenceClassification")
        named = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)] if scores else None
    model_class: Any = named or whole or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config).float()
        if (head := model.get_output_embeddings()) is not None:
            # Letters resemble each other, as in a trained model. Without that, a few steps of rewards teach nothing.
            letters = [tokenizer.get_vocab()[letter] for letter in string.ascii_letters]
            head.weight.data[letters] += 0.03 * torch.randn(head.weight.shape[1])
    if model.can_generate():  # one token in eight ends a reply, so that lengths differ and few are cut off
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(140, 172)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if vision:
        vision.save(folder)


def _shrunk(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    values = config.to_dict()
    values.pop("quantization_config", None)
    if kv_heads := values.get("num_key_value_heads"):  # one, grouped or as many as the queries
        values["num_key_value_heads"] = _HEADS if kv_heads == values["num_attention_heads"] else min(kv_heads, 2)
    for name, limit in _LIMITS.items():
        if isinstance(values.get(name := config.attribute_map.get(name, name)), int):
            values[name] = min(values[name], limit)
    if config.model_type.endswith("_vl_text"):  # how a head's frequencies divide among time, rows and columns
        values["rope_parameters"]["mrope_section"] = [2, 3, 3]
    _keep_a_layer_of_each_kind(values)
    for name in values:
        if name.startswith("vocab_size"):
            values[name] = len(tokenizer)
        elif name.endswith(("_token_id", "_token_index")):  # a token that the tokenizer lacks gets an unused id
            values[name] = getattr(tokenizer, name.replace("_index", "_id"), len(tokenizer))
        elif name in ("fullatt_block_indexes", "deepstack_visual_indexes"):
            values[name] = [0]
        elif isinstance(part := name in config.sub_configs and getattr(config, name), PreTrainedConfig):
            values[name] = _shrunk(part, tokenizer)
    return values | {"dtype": "float32"}


def _keep_a_layer_of_each_kind(values: dict[str, Any]) -> None:
    if not (kinds := values.get("layer_types")):
        return
    kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    kept *= 2 if len(kept) == 1 else 1
    if values.get("num_kv_shared_layers"):
        values["num_kv_shared_layers"], kept = len(kept), kept * 2
    values["num_hidden_layers"] = len(kept)
    for name in ("layer_types", "mlp_layer_types"):
        if values.get(name):
            values[name] = [values[name][index] for index in kept]
    if own := {int(index): changes for index, changes in (values.get("per_layer_config") or {}).items()}:
        limits = {"head_dim": 2 * _HEAD_SIZE, "num_key_value_heads": 2}
        values["per_layer_config"] = {
            place: {name: min(value, limits[name]) if name in limits else value for name, value in own[index].items()}
            for place, index in enumerate(kept)
            if index in own
        }
