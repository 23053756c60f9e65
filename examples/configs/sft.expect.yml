defaults: expectations/sft.yml

nightly: null
release: null

# With tied embeddings a letter already predicts letters: plain transformers starts at 4.95.
rehearsal:
  expect:
    train/loss: {first: [4.5, 5.2]}
