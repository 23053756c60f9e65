# Llama 3.1 8B on rows of 64K tokens, each divided among eight GPUs.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
  max_total_sequence_length: 65536
  dtensor_cfg:
    context_parallel_size: 8
    activation_checkpointing: true

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/sft-llama3.1-8b-instruct-1n8g-fsdp2cp8-long

logger:
  log_dir: logs/sft-llama3.1-8b-instruct-1n8g-fsdp2cp8-long
