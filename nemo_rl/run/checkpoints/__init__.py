"""Checkpoints: their format, the folder that holds a run's, and their export."""
