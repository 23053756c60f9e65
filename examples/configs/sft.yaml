# The base of SFT recipes. As it stands, a 135M model learns GSM8K's style of solution on a CPU.
sft:
  max_num_steps: 30
  val_period: 10
  val_at_start: true
  val_at_end: true
  val_batches: 8

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 1024
  train_global_batch_size: 8
  optimizer:
    kwargs: {lr: 1e-4, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${sft.max_num_steps}"}

data:
  train:
    dataset_name: gsm8k
    split_validation_size: 64

checkpointing:
  checkpoint_dir: results/sft
  metric_name: val:val_loss
  higher_is_better: false

logger:
  log_dir: logs/sft
