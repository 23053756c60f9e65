# DPO with a term for the chosen reply's likelihood, on one GPU.
defaults: ../../dpo_helpsteer3.yaml

dpo:
  sft_loss_weight: 0.01

checkpointing:
  checkpoint_dir: results/dpo-qwen2.5-1.5b-instruct-1n1g-fsdp2tp1-nll

logger:
  log_dir: logs/dpo-qwen2.5-1.5b-instruct-1n1g-fsdp2tp1-nll
