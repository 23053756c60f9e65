"""Parallelism that is applied to a plain Hugging Face model from outside, with one module for each technique."""
