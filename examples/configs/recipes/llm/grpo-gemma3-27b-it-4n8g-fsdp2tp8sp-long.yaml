# Gemma-3 27B with replies of up to 16K tokens.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: google/gemma-3-27b-it
  max_total_sequence_length: 16384
  optimizer:
    kwargs: {lr: 1e-6}
  dtensor_cfg:
    tensor_parallel_size: 8
    sequence_parallel: true
    activation_checkpointing: true
  generation:
    vllm_cfg: {tensor_parallel_size: 4}

cluster:
  num_nodes: 4
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-gemma3-27b-it-4n8g-fsdp2tp8sp-long

logger:
  log_dir: logs/grpo-gemma3-27b-it-4n8g-fsdp2tp8sp-long
