defaults: ../../expectations/sft.yml

nightly: null
release: null

real:
  suites: [cpu, nightly, release]
  steps: 20
  expect:
    validation/val_loss: {gain: [null, -0.2]}
