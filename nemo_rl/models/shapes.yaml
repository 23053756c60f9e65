# What decides the tensors of each bundled recipe's model. Settings that are left out are transformers' defaults.
HuggingFaceTB/SmolLM2-135M-Instruct:
  &smollm2 {model_type: llama, vocab_size: 49152, hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30,
  num_attention_heads: 9, num_key_value_heads: 3, max_position_embeddings: 8192, tie_word_embeddings: true}
HuggingFaceTB/SmolLM2-360M-Instruct:
  {<<: *smollm2, hidden_size: 960, intermediate_size: 2560, num_hidden_layers: 32, num_attention_heads: 15,
  num_key_value_heads: 5}
HuggingFaceTB/SmolVLM-256M-Instruct:
  model_type: idefics3
  scale_factor: 4
  text_config: {<<: *smollm2, vocab_size: 49280, tie_word_embeddings: false}
  vision_config: {hidden_size: 768, num_attention_heads: 12, image_size: 512, patch_size: 16}

openai-community/gpt2: {model_type: gpt2}

meta-llama/Llama-3.1-8B-Instruct:
  &llama3 {model_type: llama, vocab_size: 128256, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,
  num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072,
  rope_parameters: &llama3_rope {rope_type: llama3, rope_theta: 500000.0, factor: 8.0, low_freq_factor: 1.0,
  high_freq_factor: 4.0, original_max_position_embeddings: 8192}}
meta-llama/Llama-3.2-1B-Instruct:
  {<<: *llama3, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 16, tie_word_embeddings: true,
  rope_parameters: {<<: *llama3_rope, factor: 32.0}}

Qwen/Qwen2.5-0.5B-Instruct:
  &qwen2 {model_type: qwen2, vocab_size: 151936, hidden_size: 896, intermediate_size: 4864, num_hidden_layers: 24,
  num_attention_heads: 14, num_key_value_heads: 2, max_position_embeddings: 32768, tie_word_embeddings: true}
Qwen/Qwen2.5-1.5B-Instruct:
  &qwen2_1b {<<: *qwen2, hidden_size: 1536, intermediate_size: 8960, num_hidden_layers: 28, num_attention_heads: 12}
Qwen/Qwen2.5-1.5B: {<<: *qwen2_1b, max_position_embeddings: 131072}
Qwen/Qwen2.5-7B-Instruct:
  {<<: *qwen2, vocab_size: 152064, hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28,
  num_attention_heads: 28, num_key_value_heads: 4, tie_word_embeddings: false}
Qwen/Qwen2.5-VL-3B-Instruct:
  model_type: qwen2_5_vl
  tie_word_embeddings: true
  text_config:
    {vocab_size: 151936, hidden_size: 2048, intermediate_size: 11008, num_hidden_layers: 36, num_attention_heads: 16,
    num_key_value_heads: 2, max_position_embeddings: 128000}
  vision_config: {hidden_size: 1280, out_hidden_size: 2048}

Qwen/Qwen3-1.7B:
  &qwen3 {model_type: qwen3, vocab_size: 151936, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 28,
  num_attention_heads: 16, num_key_value_heads: 8, head_dim: 128, max_position_embeddings: 40960,
  tie_word_embeddings: true}
Qwen/Qwen3-8B:
  &qwen3_8b {<<: *qwen3, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36, num_attention_heads: 32,
  tie_word_embeddings: false}
Qwen/Qwen3-32B: {<<: *qwen3_8b, hidden_size: 5120, intermediate_size: 25600, num_hidden_layers: 64, num_attention_heads: 64}
Qwen/Qwen3-30B-A3B:
  {<<: *qwen3, model_type: qwen3_moe, num_hidden_layers: 48, num_attention_heads: 32, num_key_value_heads: 4,
  num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, norm_topk_prob: true, tie_word_embeddings: false}

Qwen/Qwen3.5-9B:
  model_type: qwen3_5
  text_config:
    &qwen3_5 {vocab_size: 248320, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 32,
    num_attention_heads: 16, num_key_value_heads: 4, head_dim: 256, linear_num_key_heads: 16, linear_num_value_heads: 32,
    max_position_embeddings: 262144}
  vision_config: {out_hidden_size: 4096}
Qwen/Qwen3.5-35B-A3B:
  model_type: qwen3_5_moe
  text_config:
    {<<: *qwen3_5, hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: 2, num_experts: 256,
    num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
  vision_config: {out_hidden_size: 2048}

google/gemma-3-1b-it:
  {model_type: gemma3_text, vocab_size: 262144, hidden_size: 1152, intermediate_size: 6912, num_hidden_layers: 26,
  num_attention_heads: 4, num_key_value_heads: 1, head_dim: 256, sliding_window: 512, max_position_embeddings: 32768}
google/gemma-3-4b-it:
  model_type: gemma3
  text_config:
    &gemma3 {vocab_size: 262208, hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 34, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, sliding_window: 1024, rope_scaling: {rope_type: linear, factor: 8.0}}
  vision_config:
    &siglip {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16, image_size: 896,
    patch_size: 14, vision_use_head: false}
google/gemma-3-27b-it:
  model_type: gemma3
  text_config:
    {<<: *gemma3, hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 62, num_attention_heads: 32,
    num_key_value_heads: 16, head_dim: 128, query_pre_attn_scalar: 168}
  vision_config: *siglip

google/gemma-4-E2B-it:
  model_type: gemma4
  text_config:
    {vocab_size: 262144, hidden_size: 1536, intermediate_size: 6144, num_hidden_layers: 35, num_attention_heads: 8,
    num_key_value_heads: 1, head_dim: 256, global_head_dim: 512, sliding_window: 512, hidden_size_per_layer_input: 256,
    num_kv_shared_layers: 20, use_double_wide_mlp: true, final_logit_softcapping: 30.0,
    layer_types: [&s sliding_attention, *s, *s, *s, &f full_attention, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s,
    *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f]}
  vision_config: {use_clipped_linears: true}
  audio_config: {}
google/gemma-4-31B-it:
  model_type: gemma4
  text_config:
    {vocab_size: 262144, hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 60, num_attention_heads: 32,
    num_key_value_heads: 16, num_global_key_value_heads: 4, head_dim: 256, global_head_dim: 512, attention_k_eq_v: true,
    sliding_window: 1024, hidden_size_per_layer_input: 0, final_logit_softcapping: 30.0, max_position_embeddings: 262144,
    use_bidirectional_attention: vision}
  vision_config:
    {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16, num_key_value_heads: 16,
    head_dim: 72, standardize: true}
