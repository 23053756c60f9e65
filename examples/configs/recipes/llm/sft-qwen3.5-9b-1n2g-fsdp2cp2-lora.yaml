# Adapters for Qwen3.5 9B, on rows of 8K tokens.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: Qwen/Qwen3.5-9B
  max_total_sequence_length: 8192
  optimizer:
    kwargs: {lr: 1e-4}
  dtensor_cfg:
    context_parallel_size: 2
    activation_checkpointing: true
    lora_cfg: {enabled: true, dim: 16}

cluster:
  gpus_per_node: 2

checkpointing:
  checkpoint_dir: results/sft-qwen3.5-9b-1n2g-fsdp2cp2-lora

logger:
  log_dir: logs/sft-qwen3.5-9b-1n2g-fsdp2cp2-lora
