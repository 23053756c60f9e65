# Qwen2.5-VL on the picture task. Name your own images with data.train.data_path.
defaults: ../../vlm_grpo.yaml

grpo:
  num_prompts_per_step: 32
  max_num_epochs: -1

policy:
  model_name: Qwen/Qwen2.5-VL-3B-Instruct
  optimizer:
    kwargs: {lr: 1e-6}

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/vlm_grpo-qwen2.5-vl-3b-instruct-1n8g-fsdp2tp1

logger:
  log_dir: logs/vlm_grpo-qwen2.5-vl-3b-instruct-1n8g-fsdp2tp1
