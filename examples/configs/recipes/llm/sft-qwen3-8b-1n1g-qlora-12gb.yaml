# Qwen3 8B on one GPU of 12 GB: adapters on a base in 4 bits.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 2048
  logprob_chunk_size: 256
  optimizer:
    kwargs: {lr: 2e-4}
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16, base_precision: nf4}

checkpointing:
  checkpoint_dir: results/sft-qwen3-8b-1n1g-qlora-12gb
  export_adapter_only: true

logger:
  log_dir: logs/sft-qwen3-8b-1n1g-qlora-12gb
