# The base of GRPO recipes with images. As it stands, SmolVLM answers the `shapes` task at its full resolution,
# which wants a GPU. recipes/vlm has a version for a CPU.
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 40
  val_period: 20
  val_at_start: true
  val_at_end: true

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  is_vlm: true
  max_total_sequence_length: 2048
  optimizer:
    kwargs: {lr: 1e-5, weight_decay: 0}
  generation:
    max_new_tokens: 12

data:
  train:
    dataset_name: shapes
    split_validation_size: 64

checkpointing:
  checkpoint_dir: results/vlm_grpo

logger:
  log_dir: logs/vlm_grpo
