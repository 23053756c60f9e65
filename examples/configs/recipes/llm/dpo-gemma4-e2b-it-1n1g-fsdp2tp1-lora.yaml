# Adapters for Gemma 4 E2B, on one GPU.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: google/gemma-4-E2B-it
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/dpo-gemma4-e2b-it-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/dpo-gemma4-e2b-it-1n1g-fsdp2tp1-lora
