# Qwen3 8B on one GPU of 12 GB: adapters on a base in 4 bits, which is also the reference.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 1024
  logprob_chunk_size: 256
  optimizer:
    kwargs: {lr: 1e-5}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16, base_precision: nf4}

checkpointing:
  checkpoint_dir: results/dpo-qwen3-8b-1n1g-qlora-12gb
  export_adapter_only: true

logger:
  log_dir: logs/dpo-qwen3-8b-1n1g-qlora-12gb
