# Adapters for Gemma-3 27B, on one node.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: google/gemma-3-27b-it
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    tensor_parallel_size: 8
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/dpo-gemma3-27b-it-1n8g-fsdp2tp8-lora

logger:
  log_dir: logs/dpo-gemma3-27b-it-1n8g-fsdp2tp8-lora
