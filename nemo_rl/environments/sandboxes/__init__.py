"""Sandboxes in which to run a program that a model has written."""
