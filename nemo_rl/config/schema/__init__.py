"""The typed schema, one file for each part of a recipe. Every key here is honoured."""
