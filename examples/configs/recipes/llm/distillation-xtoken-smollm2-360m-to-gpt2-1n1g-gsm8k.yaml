# SmolLM2 teaches GPT-2 on GSM8K's solutions, with no other loss term, in about ten minutes on one core.
distillation:
  num_prompts_per_step: 4
  max_num_steps: 20
  max_val_samples: 32
  val_period: 0
  val_at_start: true
  val_at_end: true

loss_fn:
  ce_loss_scale: 0

policy:
  model_name: openai-community/gpt2
  tokenizer:
    chat_template: "{% for message in messages %}{{ message.content }}{{ '\\n' if message.role != 'assistant' }}{% endfor %}"
  max_total_sequence_length: 512
  optimizer:
    kwargs: {lr: 1e-4, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${distillation.max_num_steps}"}

teachers:
  - model_name: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train:
    dataset_name: gsm8k
    split_validation_size: 32

logger:
  log_dir: logs/distillation-xtoken
