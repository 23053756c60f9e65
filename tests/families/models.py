"""A tiny random model of each causal family of the installed transformers, built from that family's default config."""

import dataclasses

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests import tiny

CAUSAL, MULTIMODAL = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = sorted({*CAUSAL, *MULTIMODAL})
MOST_PARAMETERS = 3_000_000


def _each(table):
    return {name: value for names, value in table.items() for name in names.split()}


# Each is set wherever a config has it. Scales are not 1, and windows are shorter than the samples, so that they count.
ALWAYS = _each(
    {
        "num_key_value_heads num_experts_per_tok moe_k moe_topk": 2,
        "n_routed_experts num_local_experts moe_num_experts": 4,
        "n_shared_experts n_group topk_group first_k_dense_replace max_window_layers": 1,
        "head_dim": 8,
        "sliding_window sliding_window_size attention_window_size local_attention attention_chunk_size": tiny.WINDOW,
        "logits_scaling logit_scale lm_head_multiplier embedding_multiplier": 1.5,
        "logits_mup_width_multiplier output_multiplier": 1.5,
        "attention_multiplier residual_multiplier": 0.4,
        "is_decoder use_sliding_window": True,
        "pad_token_id": 0,
        "bos_token_id decoder_start_token_id": 1,
        "eos_token_id": 2,
    }
)
# Each is set where its default is a number. One that is off, or that the config derives, is left so.
SIZES = _each(
    {
        "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers": 2,
        "num_encoder_layers linear_num_key_heads index_n_heads o_groups hc_mult hc_count hc_sinkhorn_iters": 2,
        "depth num_blocks num_global_layers conf_num_hidden_layers num_res_blocks n_groups": 1,
        "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads": 4,
        "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts": 4,
        "linear_num_value_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads": 4,
        "rotary_dim qk_rope_head_dim patch_size mm_tokens_per_image zero_expert_num d_rel": 4,
        "mamba_d_state state_size ssm_state_size": 4,
        "qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim": 8,
        "index_head_dim kv_channels dim_head attention_head_size query_pre_attn_scalar chunk_size": 8,
        "mamba_n_heads mamba_num_heads mamba_head_dim mamba_chunk_size hidden_size_per_layer_input": 8,
        "laurel_rank adapter_rank hc_lowrank gated_norm_rank block_size block_multiple_of": 8,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 16,
        "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank router_hidden_size": 16,
        "image_size num_position_embeddings position_embedding_size codebook_size num_embeddings": 16,
        "hidden_size d_model n_embd emb_dim embed_dim embedding_size input_embedding_size output_embedding_size": 32,
        "out_hidden_size text_hidden_size projector_hidden_size projector_input_dim projector_output_dim": 32,
        "vision_output_dim output_proj_dims output_channels mm_embed_dim audio_embed_dim base_channels": 32,
        "projection_dim backbone_hidden_size encoder_hidden_size shape_embed_dim pronunciation_embed_dim": 32,
        "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff ffn_hidden_size mlp_dim": 48,
        "intermediate_size_mlp dense_intermediate_size feed_forward_size": 48,
        "alignment_intermediate_size hidden_size_global max_image_size encoder_hash_byte_group_vocab": 32,
        "downsample_hidden_size output_dim": 32,
        "mamba_d_ssm": 64,
        "max_position_embeddings n_positions max_seq_len": 128,
        "vocab_size vocab_size_per_layer_input shape_vocab_size": tiny.VOCABULARY,
        "initializer_range": 0.1,
    }
)


def _rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": tiny.WINDOWED["layer_types"] * 2}
_SHARED_BLOCK = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
# Queries are scaled by their position once that is past the original length.
_LONG = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 4}
# By the name of a config's class: what its defaults lack, or what makes it like the family's published models.
CHANGES = _each(
    {
        "BambaConfig": {"attn_layer_indices": [1]},
        "ChameleonConfig Emu3Config": {"vocabulary_map": {"<image>": 258, "<|extra_200|>": 257}},
        "CohereCompassTextConfig": tiny.WINDOWED
        | {"rope_parameters": {"sliding_attention": _rope(1, 1, 2)["rope_parameters"], "full_attention": None}},
        "DeepseekOcr2SamVisionConfig": {"downsample_channels": [8, 32]},
        "Granite4VisionConfig": {"downsample_rate": "1/2", "deepstack_layer_map": [[0, 0]]}
        | {"spatial_target_layers": [1]},
        "DeepseekOcr2TextConfig": {"mlp_layer_types": ["dense", "sparse"]},
        "HunYuanVLTextConfig": _rope(1, 1, 1, 1),
        "Mistral4Config": {"qk_nope_head_dim": 4, "head_dim": 8}
        | {"rope_parameters": _LONG | {"llama_4_scaling_beta": 0.5, "partial_rotary_factor": 0.5}},
        "CodeGenConfig": {"n_ctx": 128},
        "DbrxAttentionConfig": {"clip_qkv": 8.0, "rope_theta": 1e4},
        "DeepseekV4Config": {
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.5,
            "num_hidden_layers": 2,
            "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
            "mlp_layer_types": ["hash_moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        },
        "Dots1Config": tiny.WINDOWED,
        "Ernie4_5_VLMoeTextConfig": _rope(1, 1, 2) | {"moe_intermediate_size": [16, 16]},
        "Gemma3nTextConfig": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
        "Gemma4TextConfig Gemma4UnifiedTextConfig": _SHARED_KV | {"global_head_dim": 16},
        "Glm4vTextConfig GlmOcrTextConfig Qwen2VLTextConfig Qwen2_5_VLTextConfig": _rope(2, 1, 1),
        "PaddleOCRTextConfig Qwen2_5OmniTextConfig Cosmos3EdgeTextConfig": _rope(2, 1, 1),
        "Glm4vMoeTextConfig": _rope(1, 1, 0, partial_rotary_factor=0.5),
        "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]], "window_size": tiny.WINDOW},
        "GraniteMoeHybridConfig OlmoHybridConfig": _HYBRID,
        "HrmTextConfig": {"H_cycles": 1, "L_cycles": 2},
        "InklingTextConfig": {"vocab_size": tiny.VOCABULARY + 5, "unpadded_vocab_size": tiny.VOCABULARY},
        "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
        "Lfm2Config Lfm2MoeConfig": _CONVOLVED,
        "LongcatFlashConfig": {"head_dim": 4, "num_layers": 2, "num_hidden_layers": 4},
        "Mamba2Config": {"num_heads": 8},
        "Ministral3Config": {"rope_parameters": _LONG | {"llama_4_scaling_beta": 0.5}},
        "MllamaTextConfig": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "Qwen2_5OmniThinkerConfig Qwen3OmniMoeThinkerConfig": {"vision_start_token_id": tiny.VOCABULARY},
        "Qwen2Config Qwen3Config Qwen2MoeConfig": tiny.WINDOWED,
        "Qwen4ExpTextConfig": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
        | {"indexer_budget": 64, "indexer_compress_ratio": 2},
        "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"]},
        "ReformerConfig": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
        "XLMConfig": {"causal": True},
        "xLSTMConfig": {"hidden_size": 128},
        "YoutuConfig": {"pad_token_id": None},  # transformers would zero that row of the export as it loads it
        "XmodConfig": {"default_language": "en_XX"},
        "ZambaConfig": _SHARED_BLOCK,
        "Zamba2Config": _SHARED_BLOCK | {"num_key_value_heads": 4},
        "ZayaConfig": {"num_experts_per_tok": 1},
        "ChameleonVQVAEConfig JanusVQVAEConfig Emu3VQVAEConfig": {"channel_multiplier": [1, 1]},
    }
)


def shrunk(default, changes=None):
    """A small config of the same class as `default`, with one layer of each kind that it has, and at least two."""
    kind = type(default)
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    values = {name: ALWAYS[name] for name in fields if name in ALWAYS}
    values |= {
        name: SIZES[name] for name, own in fields.items() if name in SIZES and isinstance(own, int | float) and own
    }
    for name in fields.keys() - ALWAYS.keys():
        if name.endswith(("_token_id", "_token_index")):  # an image's placeholder, which no sample has
            values[name] = tiny.VOCABULARY
    if "kv_lora_rank" in fields:  # latent attention expands its keys to every head
        values |= {"num_key_value_heads": 4, "head_dim": 4}
    layers = vars(default).get("num_hidden_layers")
    by_layer = {
        name: own
        for name, own in vars(default).items()
        if name in fields and name.endswith(("_types", "_type", "no_rope_layers")) and isinstance(own, list)
        if len(own) == layers
    }
    if kinds := list(zip(*by_layer.values(), strict=True)):
        kept = [kinds.index(own) for own in dict.fromkeys(kinds)]
        kept *= 2 if len(kept) == 1 else 1
        values |= {name: [own[at] for at in kept] for name, own in by_layer.items()} | {"num_hidden_layers": len(kept)}
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            values[name] = shrunk(part)
    if default.model_type == "granite4_vision":  # its default is a Llama's, which its layers cannot use
        values["text_config"] = shrunk(CONFIG_MAPPING["granite4_vision_text"]())
    return kind(**values | CHANGES.get(kind.__name__, {}) | (changes or {}))


def save(family, folder, changes):
    """Write a tiny model of the class in which the family is published, which has its towers if it has any."""
    if "text_config" in changes:  # the family of the language model to wrap
        changes = changes | {"text_config": shrunk(CONFIG_MAPPING[changes["text_config"]]())}
    config = shrunk(CONFIG_MAPPING[family](), changes)
    with torch.device("meta"):
        size = published_class(family).from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = published_class(family).from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            # Norms, biases and gates start as constants, which would hide a mix-up.
            if parameter.requires_grad and (parameter.ndim < 2 or parameter.std() < 0.05):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            if family.startswith(("gemma3n", "gemma4")) and "k_norm" in name:  # for the reason in `tiny.save`
                parameter.mul_(len(parameter) ** -0.5)
    model.save_pretrained(folder)


def published_class(family):
    return AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM


def plain(family, folder):
    """The oracle: the model as plain transformers runs it on text."""
    auto_class = AutoModelForCausalLM if family in CAUSAL else AutoModelForImageTextToText
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention(family)).eval()


def attention(family):
    return "sdpa" if family == "falcon" else "eager"  # Falcon's eager attention adds ALiBi twice
