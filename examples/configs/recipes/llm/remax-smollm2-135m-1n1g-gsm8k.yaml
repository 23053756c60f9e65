# ReMax on GSM8K. Add data.train.data_path=FOLDER to read a local copy.
defaults: remax-smollm2-135m-1n1g-arithmetic.yaml

grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 1
  max_num_steps: 400
  val_period: 50
  val_num_generations_per_prompt: 1

policy:
  optimizer:
    kwargs: {lr: 2e-6}
  generation:
    max_new_tokens: 192

data:
  train:
    dataset_name: gsm8k

logger:
  log_dir: logs/remax_gsm8k
