# Scores a 135M model on the 64 sums that the quickstart holds out.
# To score what a run has learnt, set generation.model_name to its model folder or a step_N checkpoint.
eval:
  num_tests_per_prompt: 8
  k_value: 4

generation:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  temperature: 1.0
  max_new_tokens: 14

data:
  dataset_name: arithmetic
  split_validation_size: 64
