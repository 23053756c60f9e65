rehearsal:
  suites: [cpu]
  rehearse: true
  steps: 4
  expect:
    validation/loss: {gain: [null, -0.001]}
    train/loss: {first: [1e-3, null]}
  compare: {train/loss: 1e-3, train/grad_norm: 1e-3}

nightly:
  suites: [nightly]
  steps: 30
  expect:
    validation/loss: {gain: [null, 0]}
    train/loss: {first: [1e-3, null]}
  compare: {train/loss: 0.02, train/grad_norm: 0.1}

release:
  suites: [release]
  steps: 300
  expect:
    validation/loss: {gain: [null, -0.01]}
  compare: {train/loss: 0.02}
