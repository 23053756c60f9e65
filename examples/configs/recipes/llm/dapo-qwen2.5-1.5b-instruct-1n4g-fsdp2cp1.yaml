# DAPO (Yu et al., 2025) on its own problems. The suites hold its context-parallel variants to its numbers.
defaults: ../../grpo_math_1B.yaml

grpo:
  use_leave_one_out_baseline: false
  use_dynamic_sampling: true
  batch_multiplier: 3
  reward_scaling: {enabled: true, target_min: -1}
  reward_shaping:
    enabled: true
    max_response_length: ${policy.generation.max_new_tokens}
    overlong_buffer_length: 1024

loss_fn:
  reference_policy_kl_penalty: 0
  ratio_clip_max: 0.28
  ratio_clip_c: 10

data:
  _override_: true
  train: {dataset_name: DAPOMath17K, split_validation_size: 256}

env:
  math: {math_verify_impl: dapo_math_verify}

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 8192
  optimizer:
    kwargs: {lr: 1e-6}
  generation:
    max_new_tokens: 6144

cluster:
  gpus_per_node: 4

checkpointing:
  checkpoint_dir: results/dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1

logger:
  log_dir: logs/dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1
