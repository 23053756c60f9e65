# Qwen3's mixture of experts on Megatron, trained with the experts that the old log-probs chose.
defaults: ../../grpo_math_1B_megatron.yaml

policy:
  model_name: Qwen/Qwen3-30B-A3B
  max_total_sequence_length: 4096
  train_global_batch_size: 128
  router_replay: {enabled: true}
  megatron_cfg:
    expert_model_parallel_size: 16
    activation_checkpointing: true
    optimizer: {lr: 1e-6}
  generation:
    vllm_cfg: {tensor_parallel_size: 4}

cluster:
  num_nodes: 4
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-qwen3-30b-a3b-4n8g-megatronep16

logger:
  log_dir: logs/grpo-qwen3-30b-a3b-4n8g-megatronep16
