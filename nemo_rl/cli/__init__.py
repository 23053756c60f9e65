"""The `nemo-rl` command."""
