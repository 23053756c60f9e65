defaults: ../../expectations/smollm2.yml

real:
  expect:
    train/cost: {last: [0, 0.1]}
