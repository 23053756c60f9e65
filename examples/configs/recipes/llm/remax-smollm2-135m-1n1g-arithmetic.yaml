# ReMax (Li et al., 2024) on the quickstart task.
defaults: ../../quickstart.yaml

grpo:
  adv_estimator: {name: remax}

loss_fn:
  disable_ppo_ratio: true
  token_level_loss: false
  length_normalizer: ${policy.generation.max_new_tokens}

logger:
  log_dir: logs/remax
