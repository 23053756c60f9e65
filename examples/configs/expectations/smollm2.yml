# A recipe on the quickstart's task, which the real model learns on a CPU.
defaults: grpo.yml

nightly: null
release: null

real:
  suites: [cpu, nightly, release]
  steps: 10
  expect:
    validation/accuracy: {first: [0.05, 0.3], gain: [0.2, null]}
    train/logprob_drift: {max: [0, 0.05]}
