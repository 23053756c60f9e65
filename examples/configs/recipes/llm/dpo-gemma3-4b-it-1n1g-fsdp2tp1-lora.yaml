# Adapters for Gemma-3 4B, on one GPU.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: google/gemma-3-4b-it
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/dpo-gemma3-4b-it-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/dpo-gemma3-4b-it-1n1g-fsdp2tp1-lora
