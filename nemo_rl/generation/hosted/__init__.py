"""Runs an `Engine`, such as vLLM, in a subprocess of each generation worker, in the back end's own environment."""
