"""Losses and advantage estimators: pure tensor functions that know nothing of ranks or micro-batches."""
