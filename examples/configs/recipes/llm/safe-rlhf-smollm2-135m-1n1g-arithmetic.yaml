# Safe RLHF (Dai et al., 2023): answer, but seldom restate the sum. A cost model would go in `env.cost.model_name`.
defaults: ../../quickstart.yaml

grpo:
  adv_estimator: {name: safe_rlhf}
  # Most right answers restate the sum at first. At a λ of 1 they earn nothing, and the model learns never to answer.
  safe_rlhf: {cost_limit: 0.1, lambda_init: 0.25, lambda_lr: 2, lambda_max: 0.8}

env:
  cost:
    reward_function: examples/rewards/costs.py:restates_the_sum

logger:
  log_dir: logs/safe_rlhf
