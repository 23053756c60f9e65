# DAPO (Yu et al., 2025) on the quickstart task.
defaults: ../../quickstart.yaml

grpo:
  max_num_epochs: -1
  use_leave_one_out_baseline: false
  use_dynamic_sampling: true
  dynamic_sampling_max_gen_batches: 3
  reward_scaling: {enabled: true, target_min: -1}
  reward_shaping:
    enabled: true
    max_response_length: ${policy.generation.max_new_tokens}
    overlong_buffer_length: 2

loss_fn:
  ratio_clip_max: 0.28
  ratio_clip_c: 10

logger:
  log_dir: logs/dapo
