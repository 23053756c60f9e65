# The quickstart's model has three guesses at a number from 1 to 7, with a hint after each.
defaults: quickstart.yaml

grpo:
  max_rollout_turns: 3
  val_num_generations_per_prompt: 1

policy:
  generation:
    max_new_tokens: 8

data:
  train:
    dataset_name: examples/environments/guess.py:games
    env_name: guess

env:
  guess:
    class_path: examples/environments/guess.py:Guess
    cfg: {penalty: 0.1}

logger:
  log_dir: logs/guess
