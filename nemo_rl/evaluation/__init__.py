"""`nemo-rl eval`: scores a model or a checkpoint on a dataset."""
