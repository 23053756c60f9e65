# Gemma-3 1B on maths problems.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: google/gemma-3-1b-it

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-gemma3-1b-it-1n8g-fsdp2tp1

logger:
  log_dir: logs/grpo-gemma3-1b-it-1n8g-fsdp2tp1
