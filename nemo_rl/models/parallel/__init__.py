"""Parallelism applied to a plain Hugging Face model from outside, one file for each technique."""
