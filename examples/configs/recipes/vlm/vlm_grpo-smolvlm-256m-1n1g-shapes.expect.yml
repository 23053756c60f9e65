defaults: ../../expectations/smollm2.yml

real:
  expect:
    validation/accuracy: {first: [0, 1], gain: [0, null]}
