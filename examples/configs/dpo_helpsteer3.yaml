# The base of DPO recipes for GPUs: a pass over HelpSteer3's preferences.
dpo:
  val_period: 50
  val_at_start: true
  val_at_end: true
  val_batches: 4

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 2048
  train_global_batch_size: 64
  optimizer:
    kwargs: {lr: 1e-6, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 0.1, total_iters: 20}

data:
  train:
    dataset_name: HelpSteer3
  validation:
    dataset_name: HelpSteer3

checkpointing:
  enabled: true
  checkpoint_dir: results/dpo_helpsteer3
  save_period: 50
  metric_name: val:validation-default_loss
  higher_is_better: false

logger:
  log_dir: logs/dpo_helpsteer3
