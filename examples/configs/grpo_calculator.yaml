# A model is rewarded for sums that are easier with a calculator, which it may call twice before it answers.
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 8
  max_rollout_turns: 3
  max_num_steps: 100
  val_at_start: true

policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  max_total_sequence_length: 1024
  generation:
    max_new_tokens: 96
    stop_strings: [</tool_call>]

data:
  train:
    dataset_name: examples/environments/calculator.py:problems
    env_name: calculator
    split_validation_size: 128

env:
  calculator:
    class_path: examples/environments/calculator.py:Calculator

logger:
  log_dir: logs/calculator
