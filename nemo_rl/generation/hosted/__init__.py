"""Runs an `Engine` in a process beside each generation worker, from the back end's own environment."""
