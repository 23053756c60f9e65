defaults: ../../expectations/distillation.yml

nightly: null
release: null

real:
  suites: [cpu, nightly, release]
  steps: 15
  expect:
    validation/loss: {gain: [null, -0.07]}
    train/logprob_drift: {max: [0, 0.05]}
