"""Places to run a program that a model wrote."""
