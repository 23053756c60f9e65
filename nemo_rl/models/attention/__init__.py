"""Attention over a packed sequence, on one worker or across context-parallel ones."""
