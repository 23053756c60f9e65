"""The trainer: it packs batches into micro-batches, runs them on a back end's workers and applies the heads."""
