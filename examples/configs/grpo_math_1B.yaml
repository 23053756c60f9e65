# The base of GRPO recipes: a 1.5B model on maths problems, sized for one 80 GB GPU.
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  val_period: 10
  max_val_samples: 256

policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_total_sequence_length: 512
  optimizer:
    kwargs: {lr: 5e-6, weight_decay: 0.01}
  scheduler:
    - name: torch.optim.lr_scheduler.LinearLR
      kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 50}
    - name: torch.optim.lr_scheduler.ConstantLR
      kwargs: {factor: 1.0}
    - milestones: [50]

data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 256
  default:
    prompt_file: examples/prompts/cot.txt

checkpointing:
  enabled: true
  checkpoint_dir: results/grpo
  metric_name: val:accuracy

logger:
  log_dir: logs/grpo
