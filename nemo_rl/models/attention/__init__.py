"""Attention over a flat row of tokens, block by block, on one worker or across context-parallel ones."""
