# GRPO on the picture task, on a CPU. To go on from SFT, set policy.model_name to that run's model folder.
defaults: ../../vlm_grpo.yaml

grpo:
  max_num_steps: 10

policy:
  max_total_sequence_length: 512
  sequence_packing:
    train_mb_tokens: 1024
  tokenizer:
    processor_kwargs:  # One tile of 256 pixels, 64 × 64 for each token. At 128 the model sees nothing.
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
  dtensor_cfg:
    automodel_kwargs:
      freeze_config: {freeze_vision_tower: true}

logger:
  log_dir: logs/vlm_grpo_shapes
