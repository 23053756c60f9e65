# Online DPO (Guo et al., 2024) on the quickstart task.
defaults: ../../quickstart.yaml

grpo:
  adv_estimator: {name: online_dpo}

loss_fn:
  reference_policy_kl_penalty: 0.1

logger:
  log_dir: logs/online_dpo
