# Gemma-3 27B, sharded over two nodes.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: google/gemma-3-27b-it
  dtensor_cfg:
    activation_checkpointing: true

cluster:
  num_nodes: 2
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/sft-gemma3-27b-it-2n8g-fsdp2tp1

logger:
  log_dir: logs/sft-gemma3-27b-it-2n8g-fsdp2tp1
