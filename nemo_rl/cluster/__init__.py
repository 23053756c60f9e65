"""Starts and supervises workers. A single worker runs inside the driver, and several run as Ray actors."""
