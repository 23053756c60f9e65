"""`nemo-rl sweep`: trains a grid of overrides and seeds, each run in a process of its own. Imports no torch."""
