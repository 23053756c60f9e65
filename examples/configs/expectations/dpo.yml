# The first preference loss is ln 2, since the policy is its own reference.
rehearsal:
  suites: [cpu]
  rehearse: true
  steps: 4
  expect:
    validation-default/loss: {gain: [null, -0.005]}
    train/preference_loss: {first: [0.693, 0.6933]}
  compare: {train/loss: 1e-3, train/grad_norm: 1e-3}

nightly:
  suites: [nightly]
  steps: 30
  expect:
    validation-default/loss: {gain: [null, 0]}
    train/preference_loss: {first: [0.69, 0.72]}
  compare: {train/loss: 0.02, train/grad_norm: 0.1}

release:
  suites: [release]
  steps: 300
  expect:
    validation-default/loss: {gain: [null, -0.01]}
  compare: {train/loss: 0.02}
