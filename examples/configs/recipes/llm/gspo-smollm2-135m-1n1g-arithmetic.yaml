# GSPO (Zheng et al., 2025) on the quickstart task. Its ratio differs from 1 only from a rollout's second update on.
defaults: ../../quickstart.yaml

grpo:
  use_leave_one_out_baseline: false

loss_fn:
  sequence_level_importance_ratios: true
  token_level_loss: false
  ratio_clip_min: 3e-4
  ratio_clip_max: 4e-4

policy:
  train_global_batch_size: 32

logger:
  log_dir: logs/gspo
