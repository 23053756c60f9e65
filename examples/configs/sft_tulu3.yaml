# The base of SFT recipes for GPUs: a pass over Tülu 3's instructions.
sft:
  val_period: 100
  val_at_start: true
  val_at_end: true

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 4096
  train_global_batch_size: 128
  optimizer:
    kwargs: {lr: 5e-6, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 0.1, total_iters: 20}

data:
  train:
    dataset_name: Tulu-3
    split_validation_size: 256

checkpointing:
  enabled: true
  checkpoint_dir: results/sft_tulu3
  save_period: 100
  metric_name: val:val_loss
  higher_is_better: false

logger:
  log_dir: logs/sft_tulu3
