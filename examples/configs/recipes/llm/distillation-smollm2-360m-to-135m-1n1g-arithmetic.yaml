# The 360M model teaches the 135M one how it answers "What is 7 plus 12?", in about ten minutes on one core.
distillation:
  num_prompts_per_step: 16
  max_num_steps: 15
  val_period: 0
  val_at_start: true
  val_at_end: true

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 1024
  optimizer:
    kwargs: {lr: 3e-5, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${distillation.max_num_steps}"}
  generation:
    max_new_tokens: 20

teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train:
    dataset_name: arithmetic
    split_validation_size: 128

logger:
  log_dir: logs/distillation-smollm2
