"""The typed schema, with one module for each section of a recipe. Every key here is implemented."""
