rehearsal:
  suites: [cpu]
  rehearse: true
  steps: 4
  expect:
    validation-default/loss: {gain: [null, -0.05]}
    train/loss: {first: [0.5, 1]}
  compare: {train/loss: 1e-3, train/grad_norm: 1e-3}

nightly:
  suites: [nightly]
  steps: 30
  expect:
    validation-default/loss: {gain: [null, 0]}
    train/loss: {first: [0.5, 2]}
  compare: {train/loss: 0.02, train/grad_norm: 0.1}

release:
  suites: [release]
  steps: 300
  expect:
    validation-default/loss: {gain: [null, -0.05]}
  compare: {train/loss: 0.02}
