# CISPO (MiniMax, 2025): the ratio is a weight that is clipped above, and no token loses its gradient.
defaults: ../../quickstart.yaml

loss_fn:
  use_cispo: true
  ratio_clip_min: 1
  ratio_clip_max: 5

policy:
  train_global_batch_size: 32
