# One node trains Llama 3.1 8B while vLLM, on the other, samples the next step.
defaults: ../../grpo_math_1B.yaml

grpo:
  async_grpo: {enabled: true}

loss_fn:
  use_importance_sampling_correction: true

policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
  max_total_sequence_length: 4096
  optimizer:
    kwargs: {lr: 5e-7}
  generation:
    backend: vllm
    colocated:
      enabled: false
      resources: {num_nodes: 1}

cluster:
  num_nodes: 2
  gpus_per_node: 8

checkpointing:
  checkpoint_dir: results/grpo-llama3.1-8b-instruct-2n8g-fsdp2tp1-async

logger:
  log_dir: logs/grpo-llama3.1-8b-instruct-2n8g-fsdp2tp1-async
