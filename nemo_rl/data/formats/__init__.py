"""Turns rows into conversations: column maps, messages, images and named datasets."""
