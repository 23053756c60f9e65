# Gemma-3 4B's language model on maths problems.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: google/gemma-3-4b-it
  max_total_sequence_length: 1024
  optimizer:
    kwargs: {lr: 1e-6}

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-gemma3-4b-it-1n8g-fsdp2tp1

logger:
  log_dir: logs/grpo-gemma3-4b-it-1n8g-fsdp2tp1
