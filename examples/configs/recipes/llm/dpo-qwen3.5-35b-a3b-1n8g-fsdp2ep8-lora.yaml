# Adapters for Qwen3.5's mixture of experts, on one node.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: Qwen/Qwen3.5-35B-A3B
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    expert_parallel_size: 8
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/dpo-qwen3.5-35b-a3b-1n8g-fsdp2ep8-lora

logger:
  log_dir: logs/dpo-qwen3.5-35b-a3b-1n8g-fsdp2ep8-lora
