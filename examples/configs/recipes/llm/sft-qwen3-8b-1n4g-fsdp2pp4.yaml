# Qwen3 8B in a pipeline of four stages.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: Qwen/Qwen3-8B
  dtensor_cfg:
    pipeline_parallel_size: 4
    activation_checkpointing: true

cluster:
  gpus_per_node: 4

checkpointing:
  checkpoint_dir: results/sft-qwen3-8b-1n4g-fsdp2pp4

logger:
  log_dir: logs/sft-qwen3-8b-1n4g-fsdp2pp4
