# A rehearsal's random model starts near ln 259, from guessing among its tokens.
rehearsal:
  suites: [cpu]
  rehearse: true
  steps: 4
  expect:
    validation/val_loss: {gain: [null, -0.1]}
    train/loss: {first: [5, 6.5]}
  compare: {train/loss: 1e-3, train/grad_norm: 1e-3}

nightly:
  suites: [nightly]
  steps: 30
  expect:
    validation/val_loss: {gain: [null, 0]}
    train/loss: {first: [0.1, 5]}
  compare: {train/loss: 0.02, train/grad_norm: 0.1}

release:
  suites: [release]
  steps: 300
  expect:
    validation/val_loss: {gain: [null, -0.05]}
  compare: {train/loss: 0.02}
