# The quickstart, with generation one step ahead of training, on a worker of its own.
defaults: quickstart.yaml

grpo:
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 1

loss_fn:
  use_importance_sampling_correction: true

policy:
  generation:
    colocated:
      enabled: false
      resources: {gpus_per_node: 1}

cluster:
  gpus_per_node: 2

logger:
  log_dir: logs/quickstart_async
