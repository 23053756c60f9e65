# The same run, with each micro-batch's tokens divided among four GPUs.
defaults: grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1.yaml

policy:
  dtensor_cfg:
    context_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp4

logger:
  log_dir: logs/grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp4
