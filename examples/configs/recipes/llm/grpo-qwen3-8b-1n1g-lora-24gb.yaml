# Qwen3 8B on one GPU of 24 GB. The trainer, the reference and the engine share one base in bf16.
defaults: ../../grpo_math_1B.yaml

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_val_samples: 64

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 2048
  logprob_chunk_size: 512
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16, base_precision: bfloat16}

checkpointing:
  checkpoint_dir: results/grpo-qwen3-8b-1n1g-lora-24gb
  export_adapter_only: true

logger:
  log_dir: logs/grpo-qwen3-8b-1n1g-lora-24gb
