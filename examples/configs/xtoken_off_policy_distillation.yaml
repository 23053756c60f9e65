# The base of cross-tokenizer recipes: Qwen teaches Llama on maths solutions, sized for one node of 80 GB GPUs.
distillation:
  num_prompts_per_step: 64
  max_num_steps: 1000
  val_period: 50

policy:
  model_name: meta-llama/Llama-3.2-1B-Instruct
  optimizer:
    kwargs: {lr: 2e-5, weight_decay: 0.001}

teachers:
  - model_name: Qwen/Qwen3-8B

data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 256

checkpointing:
  enabled: true
  checkpoint_dir: results/xtoken_off_policy_distillation
  metric_name: val:kl_loss
  higher_is_better: false

cluster:
  gpus_per_node: 8

logger:
  log_dir: logs/xtoken_off_policy_distillation
