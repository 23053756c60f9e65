# A 135M model learns to answer "What is 7 plus 12?" in a few minutes on a CPU.
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 20
  val_period: 10
  val_at_start: true
  val_at_end: true
  max_val_samples: 64
  val_num_generations_per_prompt: 4

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 512
  sequence_packing:
    train_mb_tokens: 1280
  optimizer:
    kwargs: {lr: 2e-5, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${grpo.max_num_steps}"}
  generation:
    max_new_tokens: 14

data:
  train:
    dataset_name: arithmetic
    split_validation_size: 64

logger:
  log_dir: logs/quickstart
