# The base of reward-model recipes. Name your pairs with data.train.data_path.
rm:
  max_num_steps: 30
  val_period: 10
  val_at_start: true
  val_at_end: true

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 1024
  train_global_batch_size: 16
  optimizer:
    kwargs: {lr: 5e-5, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${rm.max_num_steps}"}

data:
  train:
    split_validation_size: 0.1

checkpointing:
  checkpoint_dir: results/rm
  metric_name: val:validation-default_loss
  higher_is_better: false

logger:
  log_dir: logs/rm
