# The base of eval recipes: a 135M model's greedy accuracy on GSM8K's test set.
eval:
  num_tests_per_prompt: 1
  k_value: 1

generation:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct  # or a model's folder, or a step_N checkpoint
  temperature: 0
  max_new_tokens: 256

data:
  dataset_name: gsm8k
