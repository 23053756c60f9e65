defaults: ../../expectations/smollm2.yml

# The published model earns no reward before SFT, so this run shows only that sampler and trainer agree on real images.
real:
  steps: 2
  expect:
    validation/accuracy: null
    train/token_mult_prob_error: {max: [1, 1.05]}
