# Qwen3 8B on one GPU of 12 GB. The trainer, the reference and the engine share one base in 4 bits.
defaults: ../../grpo_math_1B.yaml

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_val_samples: 64

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 1024
  logprob_chunk_size: 256
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16, base_precision: nf4}

checkpointing:
  checkpoint_dir: results/grpo-qwen3-8b-1n1g-qlora-12gb
  export_adapter_only: true

logger:
  log_dir: logs/grpo-qwen3-8b-1n1g-qlora-12gb
