# Adapters for Gemma-3 4B on the picture task. Name your own images with data.train.data_path.
defaults: ../../vlm_sft.yaml

policy:
  model_name: google/gemma-3-4b-it
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/vlm_sft-gemma3-4b-it-1n1g-fsdp2tp1-lora

logger:
  log_dir: logs/vlm_sft-gemma3-4b-it-1n1g-fsdp2tp1-lora
