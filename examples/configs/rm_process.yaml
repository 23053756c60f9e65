# A process reward model, from a label for each step of a solution.
defaults: rm.yaml

rm:
  objective: process
  val_batches: 8

data:
  train:
    dataset_name: Math-Shepherd

checkpointing:
  checkpoint_dir: results/rm_process

logger:
  log_dir: logs/rm_process
