"""Checkpoints: the format of one, the store that holds all those of a run, and export to Hugging Face's format."""
