"""`nemo-rl report`: reads the folders that runs leave, and writes one page. Imports no torch."""
