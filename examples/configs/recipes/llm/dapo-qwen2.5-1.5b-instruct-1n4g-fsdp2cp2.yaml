# The same run, with each micro-batch's tokens divided among two GPUs.
defaults: dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1.yaml

policy:
  dtensor_cfg:
    context_parallel_size: 2

checkpointing:
  checkpoint_dir: results/dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp2

logger:
  log_dir: logs/dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp2
