defaults: ../../expectations/smollm2.yml

rehearsal:
  expect: &first_loss_is_ln_2
    train/logprob_drift: null
    train/loss: {first: [0.69, 0.7]}

real:
  expect: *first_loss_is_ln_2
