"""Post-training for language models, with the same numbers from a laptop CPU to a cluster."""
