# Qwen3.5's mixture of experts on maths problems.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: Qwen/Qwen3.5-35B-A3B
  max_total_sequence_length: 4096
  optimizer:
    kwargs: {lr: 1e-6}
  dtensor_cfg:
    expert_parallel_size: 8
    activation_checkpointing: true
  generation:
    vllm_cfg: {tensor_parallel_size: 4}

cluster:
  num_nodes: 4
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-qwen3.5-35b-a3b-4n8g-fsdp2ep8

logger:
  log_dir: logs/grpo-qwen3.5-35b-a3b-4n8g-fsdp2ep8
