# Qwen3's mixture of experts, with its experts divided among a node's GPUs.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: Qwen/Qwen3-30B-A3B
  dtensor_cfg:
    expert_parallel_size: 8
    activation_checkpointing: true

cluster:
  num_nodes: 2
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/sft-qwen3-30b-a3b-2n8g-fsdp2ep8

logger:
  log_dir: logs/sft-qwen3-30b-a3b-2n8g-fsdp2ep8
