# Safe RLHF (Dai et al., 2023): answer, but seldom with an equals sign. A cost model would go in `env.cost.model_name`.
defaults: ../../quickstart.yaml

grpo:
  adv_estimator: {name: safe_rlhf}
  safe_rlhf: {cost_limit: 0.1, lambda_lr: 0.5}

env:
  cost:
    reward_function: examples/rewards/costs.py:writes_an_equals_sign
    reward_input: messages

logger:
  log_dir: logs/safe_rlhf
