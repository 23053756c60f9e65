"""The regression suites: what recipes are expected to log, running them, and the summaries."""
