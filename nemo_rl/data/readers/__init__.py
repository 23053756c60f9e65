"""Turns files and Hub datasets into rows. Imports neither torch nor transformers."""
