"""Recipes: a typed schema, and the YAML and overrides that fill it. Imports neither torch nor Ray."""
