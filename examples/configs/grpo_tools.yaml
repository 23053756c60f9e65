# A 135M model learns to call the right tool and to report its result. It runs on a CPU.
defaults: quickstart.yaml

grpo:
  num_prompts_per_step: 4
  max_rollout_turns: 2
  max_num_steps: 6
  max_val_samples: 32
  val_num_generations_per_prompt: 2

policy:
  max_total_sequence_length: 640
  sequence_packing:
    train_mb_tokens: 2048
  generation:
    max_new_tokens: 44

data:
  train:
    dataset_name: examples/environments/tools.py:problems
    env_name: arithmetic
    split_validation_size: 32

env:
  arithmetic:
    tools: [examples/environments/tools.py:multiply, examples/environments/tools.py:add]

logger:
  log_dir: logs/tools
