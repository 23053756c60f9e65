"""Rewards. Nothing here imports torch, so that scorer processes start quickly."""
