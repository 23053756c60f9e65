# Adapters for Gemma-3 1B, on one GPU.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: google/gemma-3-1b-it
  optimizer:
    kwargs: {lr: 1e-4}
  dtensor_cfg:
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/sft-gemma3-1b-it-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/sft-gemma3-1b-it-1n1g-fsdp2tp1-lora
