# PPO on maths problems. The value model starts as the policy with a new scalar head.
defaults: ../../grpo_math_1B.yaml

grpo: null

ppo:
  num_prompts_per_step: 1024

value:
  optimizer:
    kwargs: {lr: 1e-5}

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  train_global_batch_size: 256
  optimizer:
    kwargs: {lr: 1e-6}

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/ppo-qwen2.5-1.5b-instruct-1n8g-fsdp2tp1

logger:
  log_dir: logs/ppo-qwen2.5-1.5b-instruct-1n8g-fsdp2tp1
