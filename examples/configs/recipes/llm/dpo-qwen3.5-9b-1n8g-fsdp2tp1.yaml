# Qwen3.5 9B, sharded over a node.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: Qwen/Qwen3.5-9B
  dtensor_cfg:
    activation_checkpointing: true

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/dpo-qwen3.5-9b-1n8g-fsdp2tp1

logger:
  log_dir: logs/dpo-qwen3.5-9b-1n8g-fsdp2tp1
