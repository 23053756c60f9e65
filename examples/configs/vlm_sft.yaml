# The base of SFT recipes with images. As it stands, SmolVLM learns the `shapes` task at its full resolution,
# which wants a GPU. recipes/vlm has a version for a CPU.
sft:
  max_num_steps: 20
  val_batches: 2
  val_at_start: true
  val_at_end: true

policy:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  is_vlm: true
  max_total_sequence_length: 2048
  train_global_batch_size: 8
  optimizer:
    kwargs: {lr: 1e-4, weight_decay: 0}
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.1, total_iters: "${sft.max_num_steps}"}

data:
  train:
    dataset_name: shapes
    split_validation_size: 64

checkpointing:
  checkpoint_dir: results/vlm_sft
  metric_name: val:val_loss
  higher_is_better: false

logger:
  log_dir: logs/vlm_sft
