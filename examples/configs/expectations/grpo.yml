# The bounds of `nightly` and `release`, in all these files, are first guesses: neither suite has run on a GPU.
rehearsal:
  suites: [cpu]
  rehearse: true
  steps: 4
  expect:
    validation/accuracy: {gain: [0.1, null]}
    train/logprob_drift: {max: [0, 1e-4]}
    train/grad_norm: {max: [1e-3, 100]}
  compare: {train/reward: 1e-3, train/grad_norm: 1e-3}

nightly:
  suites: [nightly]
  steps: 30
  expect:
    validation/accuracy: {gain: [-0.05, null]}
    train/token_mult_prob_error: {mean: [1, 1.05]}
    train/grad_norm: {mean: [1e-3, 10]}
  compare: {train/reward: 0.15, train/grad_norm: 0.3}

release:
  suites: [release]
  steps: 300
  expect:
    validation/accuracy: {gain: [0.02, null]}
    train/token_mult_prob_error: {mean: [1, 1.05]}
  compare: {train/reward: 0.15}
