checkpointing:
  checkpoint_dir: checkpoints
  enabled: true
  keep_top_k: 2
  save_period: 2
cluster:
  device: cpu
  gpus_per_node: 1
data:
  default:
    env_name: varied
  train:
    data_path: train.jsonl
  validation:
    data_path: validation.jsonl
env:
  varied:
    reward_function: reward.py:varied
grpo:
  max_num_epochs: -1
  max_num_steps: 2
  num_generations_per_prompt: 4
  num_prompts_per_step: 4
  val_at_start: true
  val_period: 2
logger:
  log_dir: logs
  num_val_samples_to_print: 0
  tensorboard_enabled: false
loss_fn:
  reference_policy_kl_penalty: 0.1
policy:
  generation:
    max_new_tokens: 5
  max_total_sequence_length: 64
  model_name: base
  optimizer:
    kwargs:
      lr: 0.01
  scheduler:
  - kwargs:
      start_factor: 0.2
      total_iters: 3
    name: torch.optim.lr_scheduler.LinearLR
  - kwargs:
      T_max: 1000
    name: torch.optim.lr_scheduler.CosineAnnealingLR
  - milestones:
    - 3
  train_global_batch_size: 8
  dtensor_cfg:
    lora_cfg:
      enabled: true
      dim: 2
