# SmolVLM learns which quarter of a picture holds the shape of a given colour, in minutes on a CPU.
defaults: ../../vlm_sft.yaml

policy:
  max_total_sequence_length: 512
  sequence_packing:
    train_mb_tokens: 1024
  tokenizer:
    processor_kwargs:  # One tile of 128 pixels, where a token covers 64 × 64.
      do_image_splitting: false
      size: {longest_edge: 128}
      max_image_size: {longest_edge: 128}
      image_seq_len: 4
  dtensor_cfg:
    automodel_kwargs:
      freeze_config: {freeze_vision_tower: true}

logger:
  log_dir: logs/vlm_sft_shapes
