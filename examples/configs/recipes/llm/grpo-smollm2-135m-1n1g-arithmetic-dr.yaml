# Dr. GRPO (Liu et al., 2025): no division by the group's spread, nor by a sample's own length.
defaults: ../../quickstart.yaml

grpo:
  use_leave_one_out_baseline: false
  normalize_rewards: false

loss_fn:
  token_level_loss: false
  length_normalizer: ${policy.generation.max_new_tokens}
