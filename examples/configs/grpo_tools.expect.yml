defaults: expectations/smollm2.yml

real:
  steps: 6
  expect:
    validation/accuracy: {first: [0.05, 0.6], gain: [0.2, null]}
