"""Losses and advantage estimators. They are pure functions of tensors, and know nothing of ranks or micro-batches."""
