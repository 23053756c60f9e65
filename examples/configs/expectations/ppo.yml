defaults: grpo.yml

rehearsal:
  expect:
    train/critic/grad_norm: {min: [1e-3, null]}
