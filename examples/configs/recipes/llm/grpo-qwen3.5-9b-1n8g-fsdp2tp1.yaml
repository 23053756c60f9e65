# Qwen3.5 9B's language model on maths problems.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: Qwen/Qwen3.5-9B
  max_total_sequence_length: 4096
  optimizer:
    kwargs: {lr: 1e-6}
  dtensor_cfg:
    activation_checkpointing: true

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-qwen3.5-9b-1n8g-fsdp2tp1

logger:
  log_dir: logs/grpo-qwen3.5-9b-1n8g-fsdp2tp1
