# REINFORCE++ (Hu et al., 2025), with its group baseline.
defaults: ../../quickstart.yaml

grpo:
  adv_estimator: {name: reinforce_plus_plus}

loss_fn:
  reference_policy_kl_penalty: 0.001
  reference_policy_kl_type: k1
  use_kl_in_reward: true
