# Qwen3 1.7B, sampled by SGLang on the same GPU.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: Qwen/Qwen3-1.7B
  max_total_sequence_length: 4096
  optimizer:
    kwargs: {lr: 1e-6}
  generation:
    backend: sglang

checkpointing:
  checkpoint_dir: results/grpo-qwen3-1.7b-1n1g-fsdp2tp1-sglang

logger:
  log_dir: logs/grpo-qwen3-1.7b-1n1g-fsdp2tp1-sglang
