# Adapters for Qwen3 8B, on one GPU.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: Qwen/Qwen3-8B
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/dpo-qwen3-8b-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/dpo-qwen3-8b-1n1g-fsdp2tp1-lora
