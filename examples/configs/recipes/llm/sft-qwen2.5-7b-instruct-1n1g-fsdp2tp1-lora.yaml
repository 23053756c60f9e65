# Adapters for Qwen2.5 7B, on one GPU.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: Qwen/Qwen2.5-7B-Instruct
  optimizer:
    kwargs: {lr: 1e-4}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/sft-qwen2.5-7b-instruct-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/sft-qwen2.5-7b-instruct-1n1g-fsdp2tp1-lora
