"""Runs agents and tools, many at once, in processes that can be killed."""
