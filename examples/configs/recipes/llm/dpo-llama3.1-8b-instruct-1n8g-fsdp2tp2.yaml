# Llama 3.1 8B on DTensor, sharded over a node, with each layer divided between two GPUs.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
  dtensor_cfg:
    tensor_parallel_size: 2
    activation_checkpointing: true

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/dpo-llama3.1-8b-instruct-1n8g-fsdp2tp2

logger:
  log_dir: logs/dpo-llama3.1-8b-instruct-1n8g-fsdp2tp2
