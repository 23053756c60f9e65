# Adapters for Gemma-3 1B, on Megatron.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: google/gemma-3-1b-it
  optimizer:
    kwargs: {lr: 1e-5}
  megatron_cfg:
    enabled: true
    peft: {enabled: true, dim: 16}

checkpointing:
  checkpoint_dir: results/dpo-gemma3-1b-it-1n1g-megatrontp1-lora

logger:
  log_dir: logs/dpo-gemma3-1b-it-1n1g-megatrontp1-lora
