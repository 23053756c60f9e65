# Safe-RLHF's cost model, whose score is above 0 for a harmful reply.
defaults: rm.yaml

rm:
  objective: cost
  val_batches: 8

data:
  train:
    dataset_name: PKU-SafeRLHF

checkpointing:
  checkpoint_dir: results/rm_cost

logger:
  log_dir: logs/rm_cost
