"""Attention over a packed sequence: which blocks of scores are needed, and the kernels that compute them."""
