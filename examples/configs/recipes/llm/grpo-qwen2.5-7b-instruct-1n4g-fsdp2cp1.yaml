# Qwen2.5 7B on maths problems. The suites hold its context-parallel variants to its numbers.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: Qwen/Qwen2.5-7B-Instruct
  max_total_sequence_length: 4096
  optimizer:
    kwargs: {lr: 1e-6}
  dtensor_cfg:
    activation_checkpointing: true

cluster:
  gpus_per_node: 4

checkpointing:
  checkpoint_dir: results/grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1

logger:
  log_dir: logs/grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1
