# Gemma-3 4B, with each layer divided between two GPUs.
defaults: ../../sft_tulu3.yaml

policy:
  model_name: google/gemma-3-4b-it
  dtensor_cfg:
    tensor_parallel_size: 2
    sequence_parallel: true
    activation_checkpointing: true

cluster:
  gpus_per_node: 2

checkpointing:
  checkpoint_dir: results/sft-gemma3-4b-it-1n2g-fsdp2tp2sp

logger:
  log_dir: logs/sft-gemma3-4b-it-1n2g-fsdp2tp2sp
