"""One short file for each algorithm, whose `train` is its loop. docs/adding-an-algorithm.md says how to write one."""
