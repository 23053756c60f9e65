# Llama 3.1 8B on Megatron, in two stages.
defaults: ../../dpo_helpsteer3.yaml

policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 2
    sequence_parallel: true
    pipeline_model_parallel_size: 2

cluster:
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/dpo-llama3.1-8b-instruct-1n8g-megatrontp2pp2

logger:
  log_dir: logs/dpo-llama3.1-8b-instruct-1n8g-megatrontp2pp2
