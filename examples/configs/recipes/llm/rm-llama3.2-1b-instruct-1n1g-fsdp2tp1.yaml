# A reward model from Llama 3.2 1B.
defaults: ../../dpo_helpsteer3.yaml

dpo: null

rm:
  val_period: 50
  val_at_start: true
  val_at_end: true
  val_batches: 4

policy:
  model_name: meta-llama/Llama-3.2-1B-Instruct
  optimizer:
    kwargs: {lr: 1e-5}

checkpointing:
  checkpoint_dir: results/rm-llama3.2-1b-instruct-1n1g-fsdp2tp1

logger:
  log_dir: logs/rm-llama3.2-1b-instruct-1n1g-fsdp2tp1
