# The base of GRPO recipes on Megatron, with the optimizer and the warm-up in Megatron's own terms.
defaults: grpo_math_1B.yaml

policy:
  megatron_cfg:
    enabled: true
    optimizer: {lr: 5e-6, weight_decay: 0.01}
    scheduler: {lr_warmup_iters: 50, lr_warmup_init: 5e-7}
    distributed_data_parallel_config: {overlap_grad_reduce: true, overlap_param_gather: true}

checkpointing:
  checkpoint_dir: results/grpo_megatron
