# Qwen3 32B teaches the 1.7B model, with each of its own layers divided among four GPUs.
defaults: ../../distillation_math.yaml

teacher:
  model_name: Qwen/Qwen3-32B
  dtensor_cfg: {tensor_parallel_size: 4}

checkpointing:
  checkpoint_dir: results/distillation-qwen3-32b-to-1.7b-1n8g-fsdp2tp1

logger:
  log_dir: logs/distillation-qwen3-32b-to-1.7b-1n8g-fsdp2tp1
