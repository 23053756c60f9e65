# The sampler's weights are a step old, except at the first step.
defaults: grpo.yml

rehearsal:
  expect:
    train/logprob_drift: {first: [0, 1e-4], max: [1e-3, 0.5]}
    train/avg_trajectory_age: {max: [1, 1]}

nightly:
  expect:
    train/avg_trajectory_age: {max: [1, 1]}
