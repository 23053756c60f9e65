# The base of on-policy distillation recipes: a 1.7B student on maths problems, sized for one node of 80 GB GPUs.
distillation:
  num_prompts_per_step: 128
  max_num_steps: 1000
  val_period: 20

policy:
  model_name: Qwen/Qwen3-1.7B
  max_total_sequence_length: 8192
  dtensor_cfg:
    activation_checkpointing: true
  optimizer:
    kwargs: {lr: 2e-5, weight_decay: 0.01}

teacher:
  model_name: Qwen/Qwen3-8B

data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 256
  default:
    prompt_file: examples/prompts/cot.txt

checkpointing:
  enabled: true
  checkpoint_dir: results/distillation
  metric_name: val:accuracy

cluster:
  gpus_per_node: 8

logger:
  log_dir: logs/distillation
