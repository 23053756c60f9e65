defaults: expectations/rm.yml

nightly: null
release: null

# Three terms of about ln 2 each: the ranking, and the sign of either reply.
rehearsal:
  expect:
    train/loss: {first: [2, 2.3]}
