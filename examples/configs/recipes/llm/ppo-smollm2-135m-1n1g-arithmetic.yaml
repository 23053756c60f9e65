# PPO (Schulman et al., 2017) on the quickstart task. The value model starts as the policy with a new scalar head.
defaults: ../../quickstart.yaml

grpo: null

ppo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 20
  val_at_start: true
  val_at_end: true
  max_val_samples: 64
  val_num_generations_per_prompt: 4

policy:
  scheduler:
    kwargs: {total_iters: "${ppo.max_num_steps}"}

logger:
  log_dir: logs/ppo
