"""Rewards and multi-turn environments. Nothing here imports torch, so that scorer processes start quickly."""
