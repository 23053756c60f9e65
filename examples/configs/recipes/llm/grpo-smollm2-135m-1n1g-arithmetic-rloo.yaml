# RLOO (Ahmadian et al., 2024): REINFORCE on whole samples, against the mean reward of the others in the group.
defaults: ../../quickstart.yaml

grpo:
  normalize_rewards: false

loss_fn:
  disable_ppo_ratio: true
  token_level_loss: false
  length_normalizer: 1
