# Qwen3 8B on one GPU of 24 GB: adapters on a base in bf16, which is also the reference.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: Qwen/Qwen3-8B
  logprob_chunk_size: 512
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16, base_precision: bfloat16}

checkpointing:
  checkpoint_dir: results/dpo-qwen3-8b-1n1g-lora-24gb
  export_adapter_only: true

logger:
  log_dir: logs/dpo-qwen3-8b-1n1g-lora-24gb
