"""The tiny models, generated data and small layouts that replace a recipe's own under `--rehearse`."""
